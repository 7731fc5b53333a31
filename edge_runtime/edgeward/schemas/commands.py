"""The operator's commands, which `Pipeline.apply_command` executes.

Commands are journalled like flows and sent in signed orders, so their tags and field names are fixed.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from edgeward.base.errors import InputError
from edgeward.schemas.alert import Alert

MAX_TEXT_LENGTH = 255
MAX_MUTE_SECONDS = 3650 * 86_400


class _InvalidCommandError(InputError, ValueError):
    """It is also a ValueError, so that msgspec reports it as a validation error when it decodes a command."""


class _Command(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        for field in msgspec.structs.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, str) and not (0 < len(value) <= MAX_TEXT_LENGTH and value.isprintable()):
                raise _InvalidCommandError(
                    f"the {field.encode_name} must be one line of 1 to {MAX_TEXT_LENGTH} characters"
                )


class MuteCommand(_Command, frozen=True, kw_only=True, tag="mute"):
    """Suppress the incidents that match every given field. `alert` supplies that alert's device and class."""

    reason: str = msgspec.field(name="reason")
    seconds: Annotated[float, Meta(gt=0, le=MAX_MUTE_SECONDS)] = msgspec.field(name="seconds")
    # When the operator gave the command, in epoch seconds.
    issued: Annotated[float, Meta(ge=0, le=1e10)] = msgspec.field(name="issued", default=0.0)
    alert: str | None = msgspec.field(name="alert", default=None)
    device: str | None = msgspec.field(name="device", default=None)
    class_: str | None = msgspec.field(default=None, name="class")
    peer: str | None = msgspec.field(name="peer", default=None)


class UnmuteCommand(_Command, frozen=True, tag="unmute"):
    """Remove a mute."""

    mute: str = msgspec.field(name="mute")


class ListMutesCommand(_Command, frozen=True, tag="mutes"):
    """List the active mutes."""


class AcceptCommand(_Command, frozen=True, tag="accept"):
    """Add an alert's peers and services to its device's profile permanently."""

    alert: str = msgspec.field(name="alert")


class ReviewCommand(_Command, frozen=True, tag="review"):
    """Show the profile of `device`, or of every device."""

    device: str | None = msgspec.field(name="device", default=None)


class RelearnCommand(_Command, frozen=True, tag="relearn"):
    """Clear the profile of `device`, and learn it again."""

    device: str = msgspec.field(name="device")


Command = MuteCommand | UnmuteCommand | ListMutesCommand | AcceptCommand | ReviewCommand | RelearnCommand


class CommandReply(msgspec.Struct):
    """The result of a command."""

    result: Any  # printed with --json
    lines: list[str]  # printed without --json
    alerts: list[Alert] = []  # to publish, because a command can end incidents
