"""A board's name, and the TLS key and certificate that authenticate it."""

import re
import secrets
import socket
from datetime import datetime, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from edgeward.board.filesystem import IDENTITY_DIRECTORY, BoardFilesystem

DEFAULT_HOSTNAMES = ("", "edgeward", "localhost", "localhost.localdomain", "tegra-ubuntu")

# Without a clock battery the date is wrong at first boot, so the validity period does not depend on it.
_NOT_VALID_BEFORE = datetime(1970, 1, 1, tzinfo=timezone.utc)
_NOT_VALID_AFTER = datetime(9999, 12, 31, tzinfo=timezone.utc)
_NAME_PATH = f"{IDENTITY_DIRECTORY}/name"


def read_board_name(board: BoardFilesystem) -> str:
    return board.read_text(_NAME_PATH)


def assign_board_name(board: BoardFilesystem) -> None:
    """Name the board after the serial number on its label, which survives reflashing, or else randomly."""
    serial = board.read_text("/sys/firmware/devicetree/base/serial-number").lower()
    name = "gw-" + (serial if re.fullmatch(r"(?!0+$)[0-9a-z]{6,32}", serial) else secrets.token_hex(5))
    board.write_file(_NAME_PATH, f"{name}\n".encode())


def set_hostname(board: BoardFilesystem) -> None:
    """Set the hostname to the board's name, if it is still one of DEFAULT_HOSTNAMES."""
    name = read_board_name(board)
    if board.read_text("/etc/hostname") in DEFAULT_HOSTNAMES:
        host_lines = board.read_text("/etc/hosts").splitlines()
        other_lines = [line for line in host_lines if not line.startswith("127.0.1.1")]
        board.write_file("/etc/hosts", "\n".join([*other_lines, f"127.0.1.1 {name}\n"]).encode())
        board.write_file("/etc/hostname", f"{name}\n".encode())
        if board.root == Path("/"):
            socket.sethostname(name)


def generate_tls_identity(board: BoardFilesystem) -> None:
    """Write a key, a self-signed certificate for the local broker, and a signing request for a remote one."""
    name, key = read_board_name(board), ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    hostnames = {name, board.read_text("/etc/hostname")}
    dns_names = sorted({"localhost", *hostnames, *(f"{hostname}.local" for hostname in hostnames)})
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(_NOT_VALID_BEFORE)
        .not_valid_after(_NOT_VALID_AFTER)
        .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, dns_names)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    signing_request = x509.CertificateSigningRequestBuilder(subject).sign(key, hashes.SHA256())
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    board.write_file(f"{IDENTITY_DIRECTORY}/board.key", key_pem, 0o640, "edgeward")
    board.write_file(f"{IDENTITY_DIRECTORY}/board.crt", certificate.public_bytes(Encoding.PEM))
    board.write_file(f"{IDENTITY_DIRECTORY}/board.csr", signing_request.public_bytes(Encoding.PEM))
