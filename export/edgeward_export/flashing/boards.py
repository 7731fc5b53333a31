"""The supported Jetson boards, and the flashing commands that NVIDIA's Quick Start gives for each."""

from typing import NamedTuple

from edgeward.base.errors import InputError

JetsonLinuxRelease = tuple[int, int, int]  # for example (36, 4, 3)
Command = list[str]

ORIN_CHIP, THOR_CHIP = "t234", "t264"
STORAGE_NAMES = {"nvme": "NVMe drive", "sd": "microSD card", "usb": "USB drive", "emmc": "eMMC"}
_ROOT_PARTITIONS = {"nvme": "nvme0n1p1", "sd": "mmcblk0p1", "usb": "sda1"}
_INITRD_FLASH_SCRIPT = "./tools/kernel_flash/l4t_initrd_flash.sh"


class JetsonBoard(NamedTuple):
    """A Jetson module on NVIDIA's own carrier board."""

    display_name: str
    config_name: str  # the BSP has a file NAME.conf
    usb_product_ids: tuple[str, ...]  # in recovery mode
    storage_types: tuple[str, ...]  # the default is first
    chip: str = ORIN_CHIP

    @property
    def has_emmc(self) -> bool:
        return "emmc" in self.storage_types


_NANO_IDS, _NX_IDS, _NANO_CONFIG = ("7523", "7623"), ("7323", "7423"), "jetson-orin-nano-devkit"
BOARDS = {
    "orin-nano": JetsonBoard("Orin Nano", _NANO_CONFIG, _NANO_IDS, ("nvme", "sd", "usb")),
    "orin-nano-super": JetsonBoard("Orin Nano", f"{_NANO_CONFIG}-super", _NANO_IDS, ("nvme", "sd", "usb")),
    "orin-nx": JetsonBoard("Orin NX", _NANO_CONFIG, _NX_IDS, ("nvme", "usb")),
    "orin-nx-super": JetsonBoard("Orin NX", f"{_NANO_CONFIG}-super", _NX_IDS, ("nvme", "usb")),
    "agx-orin": JetsonBoard("AGX Orin", "jetson-agx-orin-devkit", ("7023", "7223"), ("emmc", "nvme")),
    "thor": JetsonBoard("AGX Thor", "jetson-agx-thor-devkit", ("7026",), ("nvme",), THOR_CHIP),
    "thor-t4000": JetsonBoard("AGX Thor T4000", "jetson-agx-thor-t4000", ("7226",), ("nvme",), THOR_CHIP),
}


def check_release(board: JetsonBoard, release: JetsonLinuxRelease) -> None:
    """Raise InputError if `release` does not support the chip of `board`."""
    version = ".".join(map(str, release))
    if board.chip == THOR_CHIP and release[0] < 38:
        raise InputError(
            f"Jetson Linux {version} does not support Thor. Use 38.2 or later, and a JetPack 7 kit."
        )
    if board.chip == ORIN_CHIP and release[0] == 38:
        raise InputError(f"Jetson Linux {version} supports only Thor. For an Orin use 36.4, 36.5 or 39.2.")


def build_flash_commands(
    board: JetsonBoard, storage: str, release: JetsonLinuxRelease, board_count: int
) -> list[Command]:
    """Return the commands that flash `board_count` boards, to be run in the BSP's directory.

    For several boards there are two: the first builds the images from one board, and the second writes them.
    """
    target_arguments = [board.config_name, "external" if storage != "emmc" and board.has_emmc else "internal"]
    erase_flags = ["--erase-all"] if release >= ((38, 0, 0) if board.has_emmc else (36, 5, 0)) else []
    if storage == "emmc" and board_count == 1:
        return [["./flash.sh", *erase_flags, *target_arguments]]
    layout_flags, network_flags = _get_layout_flags(board, storage, release), ["--network", "usb0"]
    if board_count > 1:
        shared_arguments = [*erase_flags, "--massflash", str(board_count), *network_flags, *target_arguments]
        return [
            [_INITRD_FLASH_SCRIPT, "--no-flash", *layout_flags, *shared_arguments],
            [_INITRD_FLASH_SCRIPT, "--flash-only", *shared_arguments],
        ]
    extra_flags = ["--showlogs", *network_flags] if "-c" in layout_flags else []
    return [[_INITRD_FLASH_SCRIPT, *layout_flags, *erase_flags, *extra_flags, *target_arguments]]


def _get_layout_flags(board: JetsonBoard, storage: str, release: JetsonLinuxRelease) -> list[str]:
    """Return the flags that select the root device and the partition layout."""
    if storage == "emmc":
        return []
    device_flags = ["--external-device", _ROOT_PARTITIONS[storage]]
    partition_flags = ["-c", "tools/kernel_flash/flash_l4t_t234_nvme.xml"]
    if board.has_emmc:
        return [*device_flags, *partition_flags]
    if release[0] >= 38:  # the board's .conf file supplies the layout
        return [] if storage == "nvme" else device_flags
    return [*device_flags, *partition_flags, "-p", "-c bootloader/generic/cfg/flash_t234_qspi.xml"]
