"""The `edgeward` command group.

To add a command, write a module in `commands/` and add an entry to `COMMANDS`.
"""

import gc
import os
import sys
from importlib import import_module
from importlib.metadata import entry_points
from typing import NamedTuple, NoReturn

import click

from edgeward.base.errors import PATH_ERRORS, EdgewardError, sanitize_text


class CommandEntry(NamedTuple):
    """A built-in command, described without importing it."""

    target: str  # "module:function" of the click command
    summary: str  # shown by `edgeward --help`


COMMANDS = {
    "accept": CommandEntry(
        "edgeward.cli.commands.accept:accept_alert", "Add the behaviour in an alert to the baseline."
    ),
    "bench": CommandEntry("edgeward.cli.commands.bench:time_backends", "Time each backend on this device."),
    "convert": CommandEntry(
        "edgeward.cli.commands.convert:convert_files", "Print a file's traffic as flow records."
    ),
    "demo": CommandEntry("edgeward.cli.commands.demo:start_demo", "Run a gateway on a simulated site."),
    "deploy": CommandEntry(
        "edgeward.cli.commands.deploy:deploy_bundle", "Send a signed bundle to running gateways."
    ),
    "detect": CommandEntry(
        "edgeward.cli.commands.detect:detect_incidents", "Print the alerts for recorded traffic."
    ),
    "doctor": CommandEntry(
        "edgeward.cli.commands.doctor:check_installation",
        "Check a gateway's settings, machine, broker and sensor.",
    ),
    "eval": CommandEntry("edgeward.cli.commands.eval:score_bundle", "Score a bundle on labelled traffic."),
    "keygen": CommandEntry(
        "edgeward.cli.commands.keygen:create_signing_key",
        "Generate the key pair that signs bundles and commands.",
    ),
    "learn": CommandEntry(
        "edgeward.cli.commands.learn:create_baseline", "Learn a site's baseline from recorded traffic."
    ),
    "mute": CommandEntry(
        "edgeward.cli.commands.mute:mute_alerts", "Suppress some alerts for a limited time."
    ),
    "relearn": CommandEntry(
        "edgeward.cli.commands.relearn:relearn_device", "Reset one device's profile and learn it again."
    ),
    "review": CommandEntry(
        "edgeward.cli.commands.review:show_profiles", "Show what the baseline has learned."
    ),
    "run": CommandEntry("edgeward.cli.commands.run:run_gateway", "Run the gateway."),
    "schema": CommandEntry(
        "edgeward.cli.commands.schema:print_schema", "Print the JSON Schema of a record or of the settings."
    ),
    "send": CommandEntry("edgeward.cli.commands.send:send_traffic", "Publish traffic to a gateway."),
    "simulate": CommandEntry(
        "edgeward.cli.commands.simulate:generate_traffic", "Generate a simulated site's traffic."
    ),
    "watch": CommandEntry(
        "edgeward.cli.commands.watch:watch_gateways", "Show live alerts and the gateways' status."
    ),
}
# Commands that register through the `edgeward.commands` entry point group: name -> (required extra, summary).
WORKSTATION_COMMANDS = {
    "train": ("train", "Train a model on labelled traffic."),
    "export": ("export", "Make a checked bundle from a training run."),
    "provision": ("provision", "Make a kit that installs a gateway with no network."),
    "flash": ("provision", "Flash Jetson boards with a kit."),
}
WORKSTATION_PYTHON_VERSION = (3, 14)  # their modules do not parse on earlier versions
REQUIRED_EXTRAS = {"demo": "demo"} | {name: extra for name, (extra, _) in WORKSTATION_COMMANDS.items()}


class LazyCommandGroup(click.Group):
    """A click group that imports a command only when it is run, and maps errors to exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*COMMANDS, *entry_points(group="edgeward.commands").names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # Imported objects live until exit, and scanning them for garbage is a sixth of start-up time.
        gc.disable()
        try:
            if cmd_name in COMMANDS:
                module_name, _, function_name = COMMANDS[cmd_name].target.partition(":")
                return getattr(import_module(module_name), function_name)
            if cmd_name in WORKSTATION_COMMANDS and sys.version_info < WORKSTATION_PYTHON_VERSION:
                _exit_with_error(
                    f"{cmd_name} runs on a workstation with Python 3.14, and this is Python "
                    f"{sys.version.split()[0]}. There, run: pip install '.[{REQUIRED_EXTRAS[cmd_name]}]'",
                    2,
                )
            entries = entry_points(group="edgeward.commands", name=cmd_name)
            return next((entry.load() for entry in entries), None)
        finally:
            gc.freeze()
            gc.enable()

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        summaries = {name: entry.summary for name, entry in COMMANDS.items()}
        summaries |= {name: summary for name, (_, summary) in WORKSTATION_COMMANDS.items()}
        with formatter.section("Commands"):
            formatter.write_dl([(name, summaries.get(name, "")) for name in self.list_commands(ctx)])

    def invoke(self, ctx: click.Context) -> object:
        """Run the command. Print an expected error as one line, and exit with its code."""
        try:
            return super().invoke(ctx)
        except EdgewardError as error:
            _exit_with_error(error, error.exit_code)
        except ModuleNotFoundError as error:
            if (extra := REQUIRED_EXTRAS.get(ctx.invoked_subcommand or "")) is None:
                raise
            _exit_with_error(
                f"this needs {error.name}. In Edgeward's directory, run: pip install '.[{extra}]'", 2
            )
        except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return None
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else error
            _exit_with_error(message, 2 if isinstance(error, PATH_ERRORS) else 1)


def _exit_with_error(message: object, exit_code: int) -> NoReturn:
    click.echo(f"edgeward: {sanitize_text(message, 1000)}", err=True)
    sys.exit(exit_code)


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="edgeward")
def main() -> None:
    """Graph-based intrusion detection for IoT gateways."""
