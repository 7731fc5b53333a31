"""Generate and use Ed25519 keys, in PEM files that are compatible with OpenSSL."""

import os
from collections.abc import Sequence
from pathlib import Path

import platformdirs
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from edgeward.base.errors import InputError

_SIGNATURE_PREFIX = b"edgeward order 1\n"  # domain separation: no other signature by the key is a valid order
_MAX_KEY_FILE_BYTES = 10_000
_UTF8_BOM = b"\xef\xbb\xbf"


def get_default_key_path() -> Path:
    return Path(platformdirs.user_config_dir("edgeward"), "deploy.key")


def generate_key_pair(path: Path) -> Path:
    """Write a new private key to `path` with mode 600, and return the path of its public key."""
    if path.is_dir():
        raise InputError(f"{path}: is a directory. Give a file name, such as {path / 'deploy.key'}.")
    public_path = path.with_suffix(".pub")
    if path == public_path:
        raise InputError(f"{path}: .pub is for the public key. Name the private key, such as deploy.key.")
    if path.exists() or public_path.exists():
        raise InputError(f"{path}: there is a key of that name, and gateways may trust it. Choose another.")
    key = Ed25519PrivateKey.generate()
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    public_path.write_bytes(
        key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    )
    return public_path


class OrderSigner:
    """Signs orders with the private key in `path`. The constructor raises InputError if that is unusable."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(
                f"{path}: no such key. Name yours with --key, or make one with `edgeward keygen`."
            )
        try:
            key = pem.load_pem_private_key(_read_key_file(path), None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(
                f"{path}: not a private Ed25519 key without a passphrase, as `edgeward keygen` makes"
            )
        self._key = key

    def sign_content(self, content: bytes) -> bytes:
        return self._key.sign(_SIGNATURE_PREFIX + content)


class TrustStore:
    """The public keys in `paths`. The constructor raises InputError or OSError if one is unusable."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._keys = {path: _load_public_key(Path(path)) for path in paths}

    def find_signing_key(self, content: bytes, signature: bytes) -> str | None:
        """Return the path of the key for which `signature` over `content` is valid, or None."""
        for path, key in self._keys.items():
            try:
                key.verify(signature, _SIGNATURE_PREFIX + content)
            except InvalidSignature:
                continue
            return path
        return None


def _load_public_key(path: Path) -> Ed25519PublicKey:
    try:
        key = pem.load_pem_public_key(_read_key_file(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(
            f"{path}: not a public Ed25519 key. A gateway takes the .pub file of `edgeward keygen`."
        )
    return key


def _read_key_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_KEY_FILE_BYTES).removeprefix(_UTF8_BOM)
