"""The `edgeward flash` command."""

import shlex
import sys
from pathlib import Path

import click

from edgeward.base.console import print_note
from edgeward.base.errors import InputError
from edgeward.cli import options
from edgeward.cli.output import print_result
from edgeward_export.flashing.boards import BOARDS, STORAGE_NAMES
from edgeward_export.flashing.bsp import BoardSupportPackage
from edgeward_export.flashing.login import LoginAccount
from edgeward_export.flashing.plan import FlashPlan
from edgeward_export.kit.manifest import verify_kit


@click.command("flash")
@click.option("--board", "board_name", required=True, type=click.Choice(list(BOARDS), case_sensitive=False))
@click.option(
    "--bsp",
    "bsp_directory",
    required=True,
    type=options.PATH,
    metavar="DIR",
    help="NVIDIA's Linux_for_Tegra.",
)
@click.option(
    "--kit",
    "kit_directory",
    required=True,
    type=options.PATH,
    metavar="KIT",
    help="From `edgeward provision`.",
)
@click.option("--storage", type=click.Choice(list(STORAGE_NAMES)), help="[default: nvme; AGX Orin: emmc]")
@click.option(
    "--count",
    "board_count",
    type=click.IntRange(1, 10),
    default=1,
    help="Flash this many identical boards at once.",
)
@click.option("--user", metavar="NAME", help="An account to log in with. It skips NVIDIA's set-up wizard.")
@click.option("--ssh-key", type=options.PATH, metavar="KEY.pub", help="That account's public key.")
@click.option("--accept-license", is_flag=True, help="With --user: accept NVIDIA's licence unseen.")
@click.option("--add-packages", is_flag=True, help="Install missing packages into the image with apt.")
@click.option("--cpu-only", is_flag=True, help="Flash an image that has no CUDA and TensorRT.")
@click.option("--dry-run", is_flag=True, help="Print the commands, and change nothing.")
@click.option("--yes", "skip_confirmation", is_flag=True, help="Erase without asking.")
@options.as_json
def run_flash_command(
    board_name: str,
    bsp_directory: Path,
    kit_directory: Path,
    storage: str | None,
    user: str | None,
    ssh_key: Path | None,
    accept_license: bool,
    board_count: int,
    add_packages: bool,
    cpu_only: bool,
    dry_run: bool,
    skip_confirmation: bool,
    as_json: bool,
) -> None:
    """Put a kit into NVIDIA's image, and write that to the boards in recovery mode. It erases them."""
    if bool(user) != bool(ssh_key):
        raise InputError("--user and --ssh-key must be given together: the account has a key and no password")
    board = BOARDS[board_name]
    plan = FlashPlan(
        board=board,
        storage=storage or board.storage_types[0],
        board_count=board_count,
        bsp=BoardSupportPackage.from_directory(bsp_directory),
        kit_directory=kit_directory,
        manifest=verify_kit(kit_directory),
        login=LoginAccount.from_key_file(user, ssh_key, accept_license) if user and ssh_key else None,
        add_packages=add_packages,
        cpu_only=cpu_only,
    )
    errors, commands = plan.find_errors(), [*plan.build_image_commands(), *plan.build_flash_commands()]
    working_directory, erased_storage = str(plan.bsp.directory), plan.describe_erased_storage()
    result = {"folder": working_directory, "commands": commands, "erases": erased_storage}
    if errors and not dry_run:
        raise InputError(" Also, ".join(errors))
    if not user:
        print_note("With no --user, a new image waits in NVIDIA's wizard, on a screen or the serial console.")
    if dry_run:
        for error in errors:
            print_note(f"before flashing: {error}")
        lines = [f"# This erases {erased_storage}.", *map(shlex.join, [["cd", working_directory], *commands])]
        print_result(result | {"problems": errors, "flashed": 0}, lines, as_json)
        return
    if not skip_confirmation:
        _confirm_erase(plan)
    plan.flash_boards()
    summary = "Flashed. Remove any recovery jumper, and the board starts as a gateway."
    print_result(result | {"problems": [], "flashed": board_count}, [summary], as_json)


def _confirm_erase(plan: FlashPlan) -> None:
    """Prompt on stdin, and raise InputError unless the answer is yes."""
    print_note(
        f"This ERASES {plan.describe_erased_storage()}, and writes {plan.bsp} with the kit. "
        "Type yes to continue:"
    )
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("nothing was changed. Answer yes, or give --yes.")
