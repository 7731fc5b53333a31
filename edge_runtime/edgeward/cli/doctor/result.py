"""The result of one installation check."""

from typing import Literal

import msgspec


class CheckResult(msgspec.Struct, frozen=True):
    """One element of `findings` in `doctor --json`. It has a `fix` unless its `level` is `ok`."""

    check: str
    level: Literal["ok", "warning", "problem"]
    message: str
    fix: str | None = None
