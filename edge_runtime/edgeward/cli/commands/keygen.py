"""`edgeward keygen`: generates the signing key pair."""

from pathlib import Path

import click

from edgeward.cli import options
from edgeward.cli.output import print_result
from edgeward.gateway.updates.keys import generate_key_pair, get_default_key_path


@click.command("keygen")
@click.argument("key", type=options.PATH, required=False)
@options.as_json
def create_signing_key(key: Path | None, as_json: bool) -> None:
    """Generate the key pair that signs bundles and commands.

    KEY is the path of the private key. The default is the path that `deploy` reads.
    """
    key = key or get_default_key_path()
    public_key_path = generate_key_pair(key)
    lines = [
        f"private key: {key} (keep it off the gateways)",
        f"public key:  {public_key_path} "
        f"(copy it to each gateway, and start the gateway with --trust {public_key_path.name})",
    ]
    print_result({"private": str(key), "public": str(public_key_path)}, lines, as_json)
