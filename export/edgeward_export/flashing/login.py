"""The operator's account on a flashed board."""

import re
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from edgeward.base.errors import InputError

_MAX_KEY_FILE_LENGTH = 100_000
_RESERVED_USERS = ("root", "edgeward", "edgeward-meter")


@dataclass(frozen=True)
class LoginAccount:
    """An account that has SSH public keys and no password."""

    user: str
    public_keys: tuple[str, ...]
    accepts_license: bool

    @classmethod
    def from_key_file(cls, user: str, key_path: Path, accepts_license: bool) -> LoginAccount:
        """Read the public keys in `key_path`. Raise InputError if `user` or a key is invalid."""
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", user) or user in _RESERVED_USERS:
            raise InputError(
                f"--user cannot be {user!r}. Give a lower-case name other than {', '.join(_RESERVED_USERS)}."
            )
        with key_path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = [line.strip() for line in file.read(_MAX_KEY_FILE_LENGTH).splitlines()]
        public_keys = tuple(line for line in lines if line and not line.startswith("#"))
        try:
            for key in public_keys or ("",):  # a file with no keys is invalid too
                load_ssh_public_key(key.encode())
        except ValueError, UnsupportedAlgorithm:
            raise InputError(
                f"{key_path}: not a public SSH key. Give one like ~/.ssh/id_ed25519.pub."
            ) from None
        return cls(user, public_keys, accepts_license)
