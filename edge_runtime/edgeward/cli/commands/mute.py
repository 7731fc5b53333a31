"""`edgeward mute`: adds, lists and removes mutes."""

import re
import time
from typing import Any

import click

from edgeward.base.errors import InputError
from edgeward.cli import gateway_client
from edgeward.schemas.commands import MAX_MUTE_SECONDS, ListMutesCommand, MuteCommand, UnmuteCommand

_SECONDS_PER_UNIT = {
    "seconds": 1,
    "secs": 1,
    "minutes": 60,
    "mins": 60,
    "hours": 3600,
    "days": 86_400,
    "weeks": 604_800,
}


@click.command("mute")
@click.argument("alert", required=False)
@click.option("--device", metavar="TEXT", help="An IP or MAC address, or a device's or sensor's name.")
@click.option("--class", "class_", metavar="CLASS", help="An alert class, such as scan or anomaly.")
@click.option("--peer", metavar="PEER", help="An address, a network or a DNS name.")
@click.option("--reason", help="The reason for the mute, which --list shows. Required.")
@click.option(
    "--for",
    "duration",
    default="7d",
    metavar="TIME",
    help="The duration, such as 90m, 12h, 30d or 2w.  [default: 7d]",
)
@click.option("--list", "list_mutes", is_flag=True, help="List the mutes, and what each has suppressed.")
@click.option("--undo", metavar="MUTE", help="Remove the mute with this id.")
@gateway_client.target_options
def mute_alerts(
    alert: str | None,
    device: str | None,
    class_: str | None,
    peer: str | None,
    reason: str | None,
    duration: str,
    list_mutes: bool,
    undo: str | None,
    **flags: Any,
) -> None:
    """Temporarily suppress alerts with the device and class of ALERT, or alerts that match the options."""
    if sum(map(bool, (list_mutes, undo, alert or device or class_ or peer))) != 1:
        raise InputError("give exactly one of: an alert's id or --device, --class or --peer; --list; --undo")
    if list_mutes or undo:
        gateway_client.send_command_and_print_reply(
            UnmuteCommand(undo) if undo else ListMutesCommand(), **flags
        )
    elif not (reason and reason.strip()):
        raise InputError("a mute requires --reason")
    else:
        mute = MuteCommand(
            reason=reason,
            seconds=_parse_duration(duration),
            issued=time.time(),
            alert=alert,
            device=device,
            class_=class_,
            peer=peer,
        )
        gateway_client.send_command_and_print_reply(mute, **flags)


def _parse_duration(text: str) -> float:
    """Parse a number and a prefix of a unit's name, such as `90m`, into seconds. Raise InputError."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip().lower())
    unit_seconds = next(
        (seconds for name, seconds in _SECONDS_PER_UNIT.items() if match and name.startswith(match[2])), 0
    )
    if not (match and 0 < float(match[1]) * unit_seconds <= MAX_MUTE_SECONDS):
        raise InputError(
            f"--for: {text!r} is not a time of up to ten years. Write it like 90m, 12h, 30d or 2w."
        )
    return float(match[1]) * unit_seconds
