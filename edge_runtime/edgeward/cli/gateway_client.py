"""Sends an operator's command to a gateway, through its state directory or as a signed order over MQTT."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from edgeward.base.errors import EdgewardError, InputError, sanitize_text
from edgeward.cli import options
from edgeward.cli.output import print_result
from edgeward.config.settings import Settings, load_settings
from edgeward.gateway.command_queue import CommandQueue
from edgeward.gateway.state_directory import (
    DATABASE_FILE_NAME,
    DirectoryLockedError,
    get_state_directory,
    is_directory_locked,
)
from edgeward.schemas.commands import Command, CommandReply

_LOCAL_GATEWAY_HINT = "For a gateway on this machine, leave out --broker."
_key_option = click.option(
    "--key",
    type=options.PATH,
    metavar="KEY",
    help="Sign the command with this private key, and send it through the broker to a remote gateway.",
)
target_options = options.combine_options(
    options.config, options.site, options.state_dir, _key_option, options.broker, options.as_json
)


def send_command_and_print_reply(command: Command, config: Path | None, as_json: bool, **flags: Any) -> None:
    """Send `command` with the values of `target_options`, and print the reply."""
    reply = send_command(command, config, **flags)
    print_result(reply.result, [sanitize_text(line, 2000) for line in reply.lines], as_json)


def send_command(
    command: Command, config: Path | None, key: Path | None = None, **flags: Any
) -> CommandReply:
    """Send `command` to the gateway that `config` and `flags` identify, and return its reply.

    With `key` or a `broker` flag, the command is signed and sent through the broker. Otherwise it is queued
    for the running local gateway, or applied directly to the state of a stopped one.
    """
    settings = load_settings(config, **flags)
    if key or flags.get("broker"):
        return _send_signed_command(command, settings, key)
    state_directory, reply = get_state_directory(settings), None
    # Retry, because the lock may be held by another command, or by a gateway that is stopping.
    while reply is None:
        if state_directory.is_dir() and is_directory_locked(state_directory):
            reply = CommandQueue(state_directory).submit_command(command)
        else:
            with suppress(DirectoryLockedError):
                reply = _apply_to_stopped_gateway(command, settings, state_directory)
    return reply


def _apply_to_stopped_gateway(command: Command, settings: Settings, state_directory: Path) -> CommandReply:
    """Apply `command` to the stored state. Raise DirectoryLockedError if a process holds its lock."""
    # Imported here because only this route needs the pipeline, which is slow to import.
    from edgeward.gateway.startup import open_stopped_gateway

    if not ((state_directory / DATABASE_FILE_NAME).exists() or (state_directory / "commands").exists()):
        raise InputError(
            f"{state_directory}: no gateway has run here. Give its --state-dir or --site, or a --key."
        )
    with open_stopped_gateway(settings, state_directory) as durable_pipeline:
        reply = durable_pipeline.apply_command(command)
        if durable_pipeline.disk_error:
            raise EdgewardError(f"{state_directory}: cannot store the command: {durable_pipeline.disk_error}")
        return reply


def _send_signed_command(command: Command, settings: Settings, key: Path | None) -> CommandReply:
    """Send `command` as an order signed with `key`, or with the default key. Raise InputError if it fails."""
    from edgeward.fleet.dispatch import dispatch_order
    from edgeward.gateway.updates.keys import OrderSigner, get_default_key_path

    if not (key or get_default_key_path().exists()):
        raise InputError(
            f"a command sent through the broker must be signed: pass --key. {_LOCAL_GATEWAY_HINT}"
        )
    signer = OrderSigner(key or get_default_key_path())
    result = dispatch_order(command, [settings.site], settings, signer)[settings.site]
    if result.state != "done":
        hint = [_LOCAL_GATEWAY_HINT] if result.state == "refused" and not key else []
        raise InputError(f"site {settings.site}: {' '.join(result.lines + hint)}")
    return CommandReply(result.detail, result.lines)
