"""Plans a flash: computes every command and checks every precondition before anything is changed."""

import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from edgeward.base.console import print_note
from edgeward.base.errors import EdgewardError, InputError
from edgeward_export.flashing.boards import STORAGE_NAMES, Command, JetsonBoard, build_flash_commands
from edgeward_export.flashing.bsp import BoardSupportPackage
from edgeward_export.flashing.host import find_host_errors, find_recovery_errors, wait_for_boards
from edgeward_export.flashing.login import LoginAccount
from edgeward_export.kit.manifest import KitManifest

_SCRIPT_DIRECTORY = Path(__file__).parent
_UNCHANGED_MESSAGE = "No board has been changed."


@dataclass(frozen=True, kw_only=True)
class FlashPlan:
    """The inputs of one `edgeward flash`. Construction raises InputError if they are incompatible."""

    board: JetsonBoard
    storage: str
    board_count: int
    bsp: BoardSupportPackage
    kit_directory: Path
    manifest: KitManifest
    login: LoginAccount | None
    add_packages: bool
    cpu_only: bool

    def __post_init__(self) -> None:
        if self.storage not in self.board.storage_types:
            raise InputError(
                f"an {self.board.display_name} takes --storage {' or '.join(self.board.storage_types)}"
            )
        self.bsp.check_compatibility(self.board, self.manifest)
        if self.board_count > 1 and self.manifest.site and not self.manifest.local_broker:
            raise InputError(
                f"{self.board_count} boards cannot all be the site {self.manifest.site!r} on one broker. "
                "Build the kit without a site, so that each board uses its own name."
            )

    def describe_erased_storage(self) -> str:
        """Return a noun phrase for everything that flashing will erase."""
        name = self.board.display_name
        boards = f"the {name}" if self.board_count == 1 else f"each of {self.board_count} {name}"
        storage = f"the whole {STORAGE_NAMES[self.storage]}"
        if "--erase-all" in self.build_flash_commands()[-1]:
            storage = "every drive and card"
        elif self.storage != "emmc" and self.board.has_emmc:
            storage += " and the eMMC"
        return f"the boot firmware and {storage} of {boards} in recovery mode"

    def find_errors(self) -> list[str]:
        """Return a message for each failed check of the image, the host and the connected boards."""
        errors = self.bsp.find_shared_secrets(self.login.user if self.login else None)
        if (missing_packages := self._find_missing_packages()) and not self.add_packages:
            errors.append(
                f"the image lacks {', '.join(missing_packages)}. Give --add-packages to fetch them into it"
                + ("." if self.cpu_only else ", or --cpu-only to do without CUDA and TensorRT.")
            )
        return [*errors, *find_host_errors(self.bsp.directory), *find_recovery_errors(self.board, 1)]

    def build_image_commands(self) -> list[Command]:
        """Return the commands that add packages, the account and the kit to the image. None flashes."""
        root, commands = str(self.bsp.root), []
        if missing_packages := self._find_missing_packages() if self.add_packages else []:
            script = str(_SCRIPT_DIRECTORY / "add-packages.sh")
            commands.append(["bash", script, root, self.board.chip, *missing_packages])
        if login := self.login:
            if not self.bsp.has_user(login.user):
                license_flags = ["--accept-license"] if login.accepts_license else []
                commands.append(
                    ["./tools/l4t_create_default_user.sh", "-u", login.user, "-n", "edgeward", *license_flags]
                )
            commands.append(
                ["bash", str(_SCRIPT_DIRECTORY / "key-login.sh"), root, login.user, *login.public_keys]
            )
        install_script = str(self.kit_directory.resolve() / "install.sh")
        return [*commands, ["env", f"PYTHON={sys.executable}", "bash", install_script, "--root", root]]

    def build_flash_commands(self) -> list[Command]:
        """Return NVIDIA's flashing commands. Only the last one writes to the boards."""
        return build_flash_commands(self.board, self.storage, self.bsp.release, self.board_count)

    def flash_boards(self) -> None:
        """Prepare the image and write it to the boards. Raise EdgewardError if a step fails."""
        for command in self.build_image_commands():
            self._run_command(command, _UNCHANGED_MESSAGE)
        if missing_packages := self._find_missing_packages():
            raise EdgewardError(f"the image still lacks {', '.join(missing_packages)}. {_UNCHANGED_MESSAGE}")
        if errors := self.find_errors():  # preparation can take an hour, and the connected boards may change
            raise EdgewardError(f"{errors[0]} {_UNCHANGED_MESSAGE}")
        *build_commands, write_command = self.build_flash_commands()
        for command in build_commands:
            self._run_command(command, _UNCHANGED_MESSAGE)
            print_note(
                f"Put that board in recovery mode again, and then connect the other {self.board_count - 1}."
            )
            wait_for_boards(self.board, self.board_count)
        self._run_command(write_command, "Put the board in recovery mode again, and repeat the command.")

    def _find_missing_packages(self) -> list[str]:
        requirements = self.manifest.target.get_system_requirements(self.manifest.local_broker)
        if self.cpu_only:
            requirements = [requirement for requirement in requirements if requirement.component != "gpu"]
        return self.bsp.find_missing_packages(requirements)

    def _run_command(self, command: Command, failure_hint: str) -> None:
        """Run `command` in the BSP's directory, with its stdout redirected to stderr."""
        print_note(f"+ {shlex.join(command)}")
        if exit_code := subprocess.run(command, cwd=self.bsp.directory, stdout=2, check=False).returncode:
            script_name = next(Path(argument).name for argument in command if argument.endswith(".sh"))
            raise EdgewardError(f"{script_name} failed with status {exit_code}. {failure_hint}")
