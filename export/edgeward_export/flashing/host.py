"""Checks that this host can flash, and finds the boards in recovery mode on its USB ports."""

import os
import platform
import shutil
import time
from contextlib import suppress
from pathlib import Path

from edgeward.base.errors import EdgewardError
from edgeward_export.flashing.boards import BOARDS, JetsonBoard

USB_DEVICES_DIRECTORY = Path("/sys/bus/usb/devices")
NVIDIA_VENDOR_ID = "0955"
REQUIRED_TOOLS = ("abootimg", "qemu-aarch64-static", "sshpass", "xmlstarlet", "zstd")  # for NVIDIA's scripts
REQUIRED_DISK_GB = 40  # for the images that those scripts build
RECOVERY_TIMEOUT_SECONDS = 3600


def find_host_errors(bsp_directory: Path) -> list[str]:
    """Return an error message for each reason that this host cannot flash from `bsp_directory`."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return ["NVIDIA's tools run only on x86-64 Linux. Flash from an Ubuntu PC."]
    errors = []
    if os.geteuid() != 0:
        errors.append('flashing needs root. Run: sudo "$(command -v edgeward)" flash ...')
    if missing_tools := [tool for tool in REQUIRED_TOOLS if not shutil.which(tool)]:
        errors.append(
            f"this host lacks {', '.join(missing_tools)}. "
            f"Run: sudo {bsp_directory}/tools/l4t_flash_prerequisites.sh"
        )
    if (free_gb := shutil.disk_usage(bsp_directory).free // 10**9) < REQUIRED_DISK_GB:
        errors.append(
            f"{bsp_directory} has {free_gb} GB free, and the images need about {REQUIRED_DISK_GB}. Make room."
        )
    return errors


def find_recovery_errors(board: JetsonBoard, expected_count: int) -> list[str]:
    """Return an error message unless the boards in recovery mode are exactly `expected_count` of `board`.

    NVIDIA's scripts erase every board that they find, so an extra board is an error too.
    """
    names_by_id = {
        product_id: model.display_name for model in BOARDS.values() for product_id in model.usb_product_ids
    }
    connected_ids = [product_id for product_id in _list_nvidia_product_ids() if product_id in names_by_id]
    other_ids = set(connected_ids).difference(board.usb_product_ids)
    if other_names := sorted({names_by_id[product_id] for product_id in other_ids}):
        return [
            f"an {' and an '.join(other_names)} is in recovery mode. Unplug it, or give the right --board."
        ]
    if len(connected_ids) > expected_count:
        return [
            f"{len(connected_ids)} boards are in recovery mode, and this step takes {expected_count}. "
            "Unplug the others: with --count, they are asked for once the images are made."
        ]
    if len(connected_ids) < expected_count:
        usb_ids = " or ".join(f"{NVIDIA_VENDOR_ID}:{product_id}" for product_id in board.usb_product_ids)
        return [
            f"{len(connected_ids)} of {expected_count} {board.display_name} in recovery mode "
            f"(USB {usb_ids}). Connect the USB-C port, and hold Force Recovery while the power comes on."
        ]
    return []


def wait_for_boards(board: JetsonBoard, expected_count: int) -> None:
    """Wait until `expected_count` of `board` are in recovery mode, or raise EdgewardError on a timeout."""
    deadline = time.monotonic() + RECOVERY_TIMEOUT_SECONDS
    while errors := find_recovery_errors(board, expected_count):
        if time.monotonic() > deadline:
            raise EdgewardError(f"{errors[0]} No board has been changed.")
        time.sleep(1)


def _list_nvidia_product_ids() -> list[str]:
    product_ids = []
    for vendor_path in USB_DEVICES_DIRECTORY.glob("*/idVendor"):
        with suppress(OSError):  # the device was disconnected after the listing
            if vendor_path.read_text().strip() == NVIDIA_VENDOR_ID:
                product_ids.append(vendor_path.with_name("idProduct").read_text().strip())
    return product_ids
