"""The FILE arguments of a command, and the options that control how they are read."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from edgeward.base.errors import InputError
from edgeward.config.loader import load_config
from edgeward.inputs.readers.read_options import ReadOptions
from edgeward.inputs.readers.sources import InputSource
from edgeward.inputs.recordings import expand_source_pattern

CommandFunction = Callable[..., None]

BUILT_IN_MAPS = ("argus", "luflow", "westermo")  # --map accepts these names, though each format is detected
_PARSING_OPTIONS = {  # metavar and help text, by field of ReadOptions
    "date_order": ("day-first|month-first", "For dates such as 03/07/2017."),
    "clock": ("24h|working-day", "For times with no AM or PM. In a working day, 1 to 7 are the afternoon."),
    "timezone": ("ZONE", "For timestamps without a zone, such as Europe/Prague.  [default: UTC]"),
    "decimal": ("point|comma", "The decimal mark, for numbers such as 1,234."),
}
packet_bytes_option = click.option(  # for a command that also has `add_read_options`
    "--packet-bytes", is_flag=True, help="Give flows from packets their first bytes, which can hold secrets."
)


def add_read_options(command: CommandFunction) -> CommandFunction:
    """Add --map and the parsing options to `command`, which receives them as `read_options`."""

    @functools.wraps(command)
    def call_with_read_options(map_arguments: tuple[str, ...], **arguments: Any) -> None:
        option_values = {name: arguments.pop(name) for name in _PARSING_OPTIONS}
        option_values["packet_bytes"] = arguments.pop("packet_bytes", None) or None
        command(read_options=_build_read_options(map_arguments, option_values), **arguments)

    for name, (metavar, help_text) in reversed(_PARSING_OPTIONS.items()):
        click.option("--" + name.replace("_", "-"), metavar=metavar, help=help_text)(call_with_read_options)
    return click.option(
        "--map",
        "map_arguments",
        multiple=True,
        metavar="FIELD=COLUMN|YAML",
        help="The column of a table that holds a field (repeatable), or a YAML file of such pairs.",
    )(call_with_read_options)


def add_file_arguments(command: CommandFunction) -> CommandFunction:
    """Add FILE... and the read options to `command`, which receives an InputSource list, `files`."""

    @functools.wraps(command)
    def call_with_sources(files: tuple[str, ...], read_options: ReadOptions, **arguments: Any) -> None:
        patterns = (InputSource.parse_argument(file, read_options) for file in files)
        command(
            files=[source for pattern in patterns for source in expand_source_pattern(pattern)], **arguments
        )

    add_argument = click.argument("files", nargs=-1, required=True, metavar="FILE...")
    return add_argument(add_read_options(call_with_sources))


def _build_read_options(map_arguments: Sequence[str], option_values: dict[str, Any]) -> ReadOptions:
    """Combine the YAML file and the FIELD=COLUMN pairs in `map_arguments` with `option_values`."""
    paths = [Path(argument) for argument in map_arguments if Path(argument).exists() or "=" not in argument]
    pairs = [argument.partition("=") for argument in map_arguments if Path(argument) not in paths]
    paths = [path for path in paths if str(path).lower() not in BUILT_IN_MAPS or path.is_file()]
    if len(paths) > 1:
        raise InputError(f"--map takes one file, but got {paths[0]} and {paths[1]}")
    for field, _, column in pairs:
        if field.strip() not in ReadOptions.__struct_fields__:
            raise InputError(f"--map: {field!r} is not one of {', '.join(ReadOptions.__struct_fields__)}")
        option_values[field.strip()] = column
    stat_lists = [column.split(",") for field, _, column in pairs if field.strip() == "stats"]
    option_values["stats"] = tuple(name.strip() for names in stat_lists for name in names)
    return load_config(ReadOptions, paths[0] if paths else None, option_values)
