"""`edgeward accept`: adds the behaviour in an alert to the baseline."""

from typing import Any

import click

from edgeward.cli import gateway_client
from edgeward.schemas.commands import AcceptCommand


@click.command("accept")
@click.argument("alert_id", metavar="ALERT")
@gateway_client.target_options
def accept_alert(alert_id: str, **flags: Any) -> None:
    """Permanently accept the device, peers and services of ALERT as normal. ALERT is an alert's id."""
    gateway_client.send_command_and_print_reply(AcceptCommand(alert_id), **flags)
