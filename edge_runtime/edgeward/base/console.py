"""Prints a command's diagnostics."""

import click


def print_note(text: str) -> None:
    """Print `text` to standard error, so that standard output holds only results."""
    click.echo(text, err=True)
