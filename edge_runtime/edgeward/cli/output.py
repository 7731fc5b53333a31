"""Prints a command's results to standard output. Everything else goes to standard error."""

import click
import msgspec

from edgeward.schemas.alert import Alert


def print_result(result: object, lines: list[str], as_json: bool) -> None:
    """Print `result` as one line of JSON if `as_json`, otherwise print `lines`."""
    click.echo(msgspec.json.encode(result).decode() if as_json else "\n".join(lines))


def print_alert(alert: Alert, as_json: bool) -> None:
    """Print `alert` as one line of JSON or text."""
    print_result(alert, [alert.format_line()], as_json)
