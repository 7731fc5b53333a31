import click
import pytest

from edgeward.cli import COMMANDS, main


@pytest.mark.parametrize("name", COMMANDS)
def test_table_entry_resolves_to_documented_command_of_same_name(name):
    command = main.get_command(click.Context(main), name)
    assert command.name == name
    assert command.help
