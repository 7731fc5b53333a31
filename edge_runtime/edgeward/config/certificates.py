"""Load the TLS certificate that a section of the settings names."""

import ssl

from edgeward.base.errors import InputError


def load_certificate(
    context: ssl.SSLContext, section: str, cert_file: str | None, key_file: str | None
) -> None:
    """Load `cert_file` and `key_file` into `context`, if `cert_file` is set.

    Raise InputError if they are unusable. `section` is their section of the settings, for the message.
    """
    if not cert_file:
        if key_file:
            raise InputError(
                f"{section}.key_file is set without its certificate. Set {section}.cert_file too."
            )
        return
    try:
        context.load_cert_chain(cert_file, key_file, password="")  # an empty password disables the prompt
    except OSError as error:
        raise InputError(
            f"cannot use {section}.cert_file {cert_file} with its key {key_file or 'in the same file'}: "
            f"{error.strerror}. It must be PEM, and the key must match and have no passphrase."
        ) from None
