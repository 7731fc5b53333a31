"""Pass commands from local processes to a running gateway, as files in the state directory.

A request is `commands/<id>.command`, and its reply is `commands/<id>.answer`. Write access to the state
directory is the authorisation, so these commands need no key.
"""

import logging
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from edgeward.base.atomic_files import write_file_atomically
from edgeward.base.errors import EdgewardError, InputError, sanitize_text
from edgeward.base.versioned_json import DECODE_ERRORS
from edgeward.gateway.state_directory import is_directory_locked
from edgeward.schemas.commands import Command, CommandReply

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.2
MAX_COMMANDS_PER_POLL = 16  # each syncs the disk, so a long queue must not hold up detection


class CommandQueue:
    """Both ends of the queue: a client calls `submit_command`, and the gateway calls `process_commands`."""

    def __init__(self, state_directory: Path) -> None:
        self._state_directory, self._directory = state_directory, state_directory / "commands"
        self._poll_at = 0.0

    def prepare_directory(self) -> None:
        """Create the queue's directory, and delete the replies that no client collected."""
        with suppress(OSError):  # the disk may be full
            self._directory.mkdir(exist_ok=True)
            for stale_reply_path in self._directory.glob("*.answer"):
                stale_reply_path.unlink()

    def process_commands(self, now: float, apply_command: Callable[[Command], CommandReply]) -> None:
        """Answer some pending requests with `apply_command`, at most once in POLL_INTERVAL_SECONDS."""
        if now < self._poll_at:
            return
        self._poll_at = now + POLL_INTERVAL_SECONDS
        try:
            file_names = os.listdir(self._directory)  # noqa: PTH208 - the main cost of an idle gateway
        except OSError:
            return
        answered_count = 0
        for file_name in file_names:
            if file_name.endswith(".command") and answered_count < MAX_COMMANDS_PER_POLL:
                with suppress(OSError):  # the client has timed out and deleted its request, and reports that
                    self._process_request(self._directory / file_name, apply_command)
                    answered_count += 1

    def submit_command(self, command: Command, timeout_seconds: float = 60.0) -> CommandReply | None:
        """Queue `command` and return the reply, or None if the directory is unlocked before it is read.

        Raise InputError if the gateway rejects it, and EdgewardError after `timeout_seconds`.
        """
        request_path = self._directory / f"{secrets.token_hex(8)}.command"
        reply_path, deadline = request_path.with_suffix(".answer"), time.monotonic() + timeout_seconds
        self._directory.mkdir(exist_ok=True)
        write_file_atomically(request_path, msgspec.json.encode(command))
        try:
            while not reply_path.exists():
                if not is_directory_locked(self._state_directory) and request_path.exists():
                    return None
                if time.monotonic() > deadline:
                    raise EdgewardError(
                        f"the gateway on {self._state_directory} did not reply within {timeout_seconds:g} s. "
                        "See its log."
                    )
                time.sleep(0.02)
            reply = msgspec.json.decode(reply_path.read_bytes(), type=CommandReply | str)
        finally:
            request_path.unlink(missing_ok=True)
            reply_path.unlink(missing_ok=True)
        if isinstance(reply, str):
            raise InputError(reply)
        return reply

    def _process_request(self, request_path: Path, apply_command: Callable[[Command], CommandReply]) -> None:
        content = request_path.read_bytes()
        request_path.unlink()
        reply: CommandReply | str  # a string is an error message
        try:
            reply = apply_command(msgspec.json.decode(content, type=Command))
            log.info("local command: %s", sanitize_text(content.decode()))
        except (InputError, *DECODE_ERRORS) as error:
            reply = str(error)
        write_file_atomically(request_path.with_suffix(".answer"), msgspec.json.encode(reply))
