"""`edgeward watch`: prints live alerts and gateway status."""

import math
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import click

from edgeward.base.console import print_note
from edgeward.base.errors import sanitize_text
from edgeward.cli import options
from edgeward.cli.output import print_result
from edgeward.config.settings import Settings, load_settings
from edgeward.fleet.monitor import AlertFilter, FleetMonitor, GatewayStatus, format_event
from edgeward.gateway.outputs.formats import ALERT_FORMATS
from edgeward.mqtt.connection import BrokerConnection
from edgeward.schemas.alert import Alert
from edgeward.schemas.incident_policy import INCIDENT_POLICIES
from edgeward.schemas.severity import SEVERITIES, Severity
from edgeward.schemas.topics import SiteTopics

COLOURS = {"critical": "bright_red", "high": "red", "medium": "yellow", "offline": "red", "silent": "red"}
CONNECT_TIMEOUT_SECONDS = 10.0
RETAINED_WAIT_SECONDS = 3.0  # time for the broker to deliver retained status messages


@click.command("watch")
@options.config
@options.broker
@click.option("--site", metavar="NAME", help="Show one site.  [default: the configured site, or else all]")
@click.option("--all", "all_sites", is_flag=True, help="Show all sites, even if one is configured.")
@click.option("--severity", type=click.Choice(SEVERITIES, False), default="low", help="The minimum severity.")
@click.option(
    "--class", "classes", multiple=True, metavar="NAME", help="An alert class, such as scan. Repeatable."
)
@click.option(
    "--device", "devices", multiple=True, metavar="TEXT", help="An address, network or name. Repeatable."
)
@click.option("--stats", is_flag=True, help="Show stats every 5 s, not only when health changes.")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Exit after this many alerts.")
@click.option(
    "--format", "format_name", type=click.Choice([*ALERT_FORMATS]), help="Print only alerts, in this format."
)
@options.as_json
def watch_gateways(
    config: Path | None,
    all_sites: bool,
    severity: Severity,
    classes: tuple[str, ...],
    devices: tuple[str, ...],
    stats: bool,
    count: int | None,
    format_name: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Show live alerts and the gateways' status, until interrupted."""
    settings = load_settings(config, **flags)
    monitor = FleetMonitor(AlertFilter(severity, classes, devices), stats)
    for name in sorted(set(map(str.lower, classes)) - set(INCIDENT_POLICIES)):
        built_in_classes = ", ".join(INCIDENT_POLICIES)
        warning = f"only a custom model can report the class {name!r}. Built-in classes: {built_in_classes}."
        print_note(sanitize_text(warning))
    is_single_site = not all_sites and (flags["site"] or settings.site != Settings().site)
    topics = SiteTopics(settings.site if is_single_site else "+")
    connection = BrokerConnection(
        settings,
        f"edgeward-watch-{secrets.token_hex(4)}",
        [topics.status, topics.stats, topics.get_alert_topic()],
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with closing(connection), suppress(KeyboardInterrupt):
        connection.wait_until_connected(CONNECT_TIMEOUT_SECONDS)
        scope = f"site {settings.site}" if is_single_site else "every site"
        print_note(f"watching {scope} on {connection.broker}")
        for _ in islice(_print_events(_receive_events(connection, monitor), format_name, as_json), count):
            pass


def _receive_events(connection: BrokerConnection, monitor: FleetMonitor) -> Iterator[Alert | GatewayStatus]:
    """Yield alerts and status changes indefinitely. Report connection changes on standard error."""
    connected, warning_deadline = True, time.monotonic() + RETAINED_WAIT_SECONDS
    while True:
        for message in connection.poll_messages(1.0):
            try:
                if (event := monitor.process_message(message, time.monotonic())) is not None:
                    yield event
            except ValueError as error:
                print_note(sanitize_text(f"skipped a message on {message.topic}: {error}"))
        yield from monitor.detect_silent_gateways(time.monotonic())
        if time.monotonic() > warning_deadline and not monitor.has_gateways:
            warning_deadline = math.inf
            print_note("no gateway has reported yet. Is `edgeward run` using this broker and site?")
        if connected != connection.connected:
            connected = connection.connected
            print_note(
                "reconnected"
                if connected
                else f"{connection.error_message}: alerts are missed until the connection is restored"
            )


def _print_events(
    events: Iterator[Alert | GatewayStatus], format_name: str | None, as_json: bool
) -> Iterator[Alert]:
    """Print `events`, and yield each alert after printing it. With `format_name`, print only alerts."""
    for event in events:
        if not format_name:
            colour_key = event.severity if isinstance(event, Alert) else event.status
            line = f"{sanitize_text(event.site, 64):<12} {format_event(event)}"
            print_result(event, [click.style(line, COLOURS.get(colour_key))], as_json)
        elif isinstance(event, Alert):
            try:
                converted = ALERT_FORMATS[format_name](event)
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                # An alert's `evidence` has no schema, so a foreign message can hold anything.
                print_note(
                    sanitize_text(f"skipped an alert of {event.site}: no {format_name} conversion: {error!r}")
                )
                continue
            print_result(converted, [], as_json=True)
        if isinstance(event, Alert):
            yield event
