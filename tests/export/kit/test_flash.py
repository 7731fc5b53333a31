"""`edgeward flash`, against fake USB devices and a fake BSP whose scripts log their arguments."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from edgeward.cli import main
from edgeward_export.flashing import host
from edgeward_export.flashing.boards import BOARDS
from edgeward_export.kit.manifest import verify_kit, write_manifest
from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json, require_tool
from support.images import JETPACK_FILES, create_fake_root, write_file

INITRD = "./tools/kernel_flash/l4t_initrd_flash.sh"
LAYOUT = "-c tools/kernel_flash/flash_l4t_t234_nvme.xml"
QSPI = f"{LAYOUT} -p '-c bootloader/generic/cfg/flash_t234_qspi.xml'"
NVME, USB0 = "--external-device nvme0n1p1", "--showlogs --network usb0"
NANO, AGX = "jetson-orin-nano-devkit", "jetson-agx-orin-devkit"
QUICK_START_COMMANDS = [  # from release 38, the guide uses the symlink ./l4t_initrd_flash.sh
    ("orin-nano", "36.4.0", f"{INITRD} {NVME} {QSPI} {USB0} {NANO} internal"),
    ("orin-nano-super", "36.5.0", f"{INITRD} {NVME} {QSPI} --erase-all {USB0} {NANO}-super internal"),
    (
        "orin-nano --storage sd",
        "36.4.3",
        f"{INITRD} --external-device mmcblk0p1 {QSPI} {USB0} {NANO} internal",
    ),
    ("orin-nx", "36.4.4", f"{INITRD} {NVME} {QSPI} {USB0} {NANO} internal"),
    ("orin-nx-super", "39.2.0", f"{INITRD} --erase-all {NANO}-super internal"),
    ("orin-nx --storage usb", "39.2.0", f"{INITRD} --external-device sda1 --erase-all {NANO} internal"),
    ("agx-orin", "36.5.0", f"./flash.sh {AGX} internal"),
    ("agx-orin", "39.2.0", f"./flash.sh --erase-all {AGX} internal"),
    ("agx-orin --storage nvme", "36.4.3", f"{INITRD} {NVME} {LAYOUT} {USB0} {AGX} external"),
    ("thor", "38.2.0", f"{INITRD} --erase-all jetson-agx-thor-devkit internal"),
    ("thor-t4000", "38.4.0", f"{INITRD} --erase-all jetson-agx-thor-t4000 internal"),
]
LOG_ARGUMENTS_SCRIPT = (
    '#!/bin/bash\n[ -e rootfs/opt/edgeward/current ] && printf "%q " "$0" "$@" >>calls && echo >>calls\n'
)
CREATE_USER_SCRIPT = """#!/bin/sh
echo "$2:x:1000:1000::/home/$2:/bin/bash" >>rootfs/etc/passwd
echo "$2:"'$1$from$timestamp:19000::::::' | tee -a rootfs/etc/shadow >rootfs/etc/shadow-
"""
APT_GET_SCRIPT = """#!/bin/sh
[ -e /opt/nvidia/l4t-packages/.nv-l4t-disable-boot-fw-update-in-preinstall ] || exit 100
echo "$@" >>/apt.log
[ $1 != install ] || : >/usr/sbin/$4
"""


class FlashStation:
    """A fake BSP, a kit, and one `board` in recovery mode."""

    def __init__(self, directory, provision, board, release):
        self.board, self.usb, self.bsp = BOARDS[board], directory / "usb", directory / "Linux for Tegra"
        jetpack, python = (6, "3.10") if release < "37" else (7, "3.12")
        self.root = create_fake_root(self.bsp / "rootfs", python)
        for name in (*JETPACK_FILES, "etc/nv_tegra_release", f"../{self.board.config_name}.conf"):
            write_file(self.root, name)
        self.set_release(release)
        for script in ("flash.sh", INITRD):
            write_file(self.bsp, script, LOG_ARGUMENTS_SCRIPT, 0o755)
        write_file(self.bsp, "tools/l4t_create_default_user.sh", CREATE_USER_SCRIPT, 0o755)
        self.kit = provision("--jetpack", jetpack)
        self.command = ["flash", "--board", board, "--bsp", self.bsp, "--kit", self.kit]
        self.connect_device("1-1", self.board.usb_product_ids[0])
        self.connect_device("1-9", "7020")  # a running Jetson, not in recovery mode

    def set_release(self, release):
        write_file(
            self.bsp,
            "nv_tegra/bsp_version",
            "BSP_BRANCH={}\nBSP_MAJOR={}\nBSP_MINOR={}\n".format(*release.split(".")),
        )

    def stub_install_script(self):
        """Replace install.sh with a stub. The real script takes seconds, and other tests cover it."""
        manifest = verify_kit(self.kit)
        write_file(self.kit, "install.sh", 'mkdir -p "$2/opt/edgeward/current"')
        write_manifest(self.kit, manifest)

    def connect_device(self, port, product_id):
        write_file(self.usb, f"{port}/idProduct", f"{product_id}\n")
        write_file(self.usb, f"{port}/idVendor", "0955\n")

    def read_calls(self):
        return list(map(shlex.split, (self.bsp / "calls").read_text().splitlines()))

    def is_unchanged(self):
        return not (self.bsp / "calls").exists() and not (self.root / "opt").exists()


@pytest.fixture
def create_station(provision, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "USB_DEVICES_DIRECTORY", tmp_path / "usb")
    monkeypatch.setattr(host, "REQUIRED_TOOLS", ("bash",))
    monkeypatch.setattr(host, "REQUIRED_DISK_GB", 0)
    monkeypatch.setattr(host.platform, "machine", lambda: "x86_64")
    return lambda board="orin-nano", release="36.4.3": FlashStation(tmp_path, provision, board, release)


@pytest.mark.parametrize(("board", "release", "expected"), QUICK_START_COMMANDS)
def test_flash_command_matches_quick_start_and_dry_run(create_station, board, release, expected):
    board, *flags = board.split()
    station = create_station(board, release)
    station.stub_install_script()
    assert invoke_cli(*station.command, *flags, "--dry-run").stdout.splitlines()[-1] == expected
    assert station.is_unchanged()
    (result,) = invoke_cli_json(*station.command, *flags, "--yes")
    assert station.read_calls() == [shlex.split(expected)] == result["commands"][-1:]


def test_quick_start_table_covers_every_board():
    assert {board.split()[0] for board, _, _ in QUICK_START_COMMANDS} == set(BOARDS)


def test_mass_flash_builds_images_from_one_board(create_station, monkeypatch):
    station, ports = create_station("agx-orin"), iter(["1-2", "1-3"])
    clock = type(
        "Clock", (), {"monotonic": lambda: 0, "sleep": lambda _: station.connect_device(next(ports), "7023")}
    )
    monkeypatch.setattr(host, "time", clock)
    invoke_cli(*station.command, "--count", 3, "--yes")
    shared_arguments = f"--massflash 3 --network usb0 {AGX} internal"
    assert station.read_calls() == [
        f"{INITRD} {step} {shared_arguments}".split() for step in ("--no-flash", "--flash-only")
    ]
    assert next(ports, None) is None


@pytest.mark.parametrize(("answer", "expected_exit_code"), [("yes\n", 0), ("\n", 2), ("no\n", 2), ("", 2)])
def test_flash_describes_erased_storage_and_requires_confirmation(create_station, answer, expected_exit_code):
    station = create_station()
    result = CliRunner().invoke(main, list(map(str, station.command)), input=answer)
    assert "ERASES the boot firmware and the whole NVMe drive of the Orin Nano" in result.stderr
    assert (result.exit_code, station.is_unchanged()) == (expected_exit_code, bool(expected_exit_code))


@pytest.mark.parametrize(
    ("inject_fault", "expected_message"),
    [
        (lambda station: station.set_release("36.3.0"), "36.3.0 is not supported"),
        (lambda station: station.set_release("38.2.0"), "supports only Thor"),
        (lambda station: station.set_release("39.2.0"), "--jetpack 7"),
        (lambda station: shutil.rmtree(station.bsp / "nv_tegra"), "Give the unpacked Linux_for_Tegra"),
        (lambda station: (station.bsp / f"{NANO}.conf").unlink(), f"has no {NANO}.conf"),
        (lambda station: (station.root / "etc/nv_tegra_release").unlink(), "apply_binaries.sh"),
        (lambda station: shutil.rmtree(station.root / "usr/local"), "lacks nvidia-jetpack"),
        (lambda station: (station.root / "usr/sbin/mosquitto").unlink(), "lacks mosquitto"),
        (
            lambda station: write_file(station.root, "etc/shadow", "nvidia:$1$a$b:1::::::\n"),
            "user nvidia has a password",
        ),
        (lambda station: write_file(station.root, "etc/shadow", "root::1::::::\n"), "an empty password"),
        (lambda station: write_file(station.root, "etc/edgeward/board/board.key"), "one board's keys"),
        (lambda station: write_file(station.kit, "install.sh"), "missing or changed"),
        (lambda station: shutil.rmtree(station.usb / "1-1"), "0 of 1 Orin Nano in recovery mode"),
        (lambda station: station.connect_device("1-2", "7523"), "2 boards are in recovery mode"),
        (lambda station: station.connect_device("1-1", "7023"), "an AGX Orin is in recovery mode"),
        (lambda station: setattr(host, "REQUIRED_TOOLS", ("no-such-tool",)), "l4t_flash_prerequisites.sh"),
        (lambda station: setattr(host.platform, "machine", lambda: "aarch64"), "only on x86-64"),
        (lambda station: station.command.extend(["--storage", "emmc"]), "takes --storage nvme or"),
        (
            lambda station: station.command.extend(["--user", "ada", "--ssh-key", station.kit / "target"]),
            "not a public SSH key",
        ),
    ],
)
def test_failed_check_leaves_image_and_board_unchanged(create_station, inject_fault, expected_message):
    station = create_station()
    inject_fault(station)
    assert expected_message in invoke_cli_error(*station.command, "--yes")
    assert station.is_unchanged()


def test_dry_run_lists_errors_without_a_board(create_station):
    station = create_station()
    shutil.rmtree(station.usb)
    shutil.rmtree(station.root / "usr/local")
    (result,) = invoke_cli_json(*station.command, "--dry-run")
    assert ["nvidia-jetpack" in error for error in result["problems"]] == [True, False]
    assert len(invoke_cli_json(*station.command, "--dry-run", "--cpu-only")[0]["problems"]) == 1


def test_flash_script_failure_is_reported(create_station):
    station = create_station()
    station.stub_install_script()
    write_file(station.bsp, INITRD, "#!/bin/sh\nexit 3\n", 0o755)
    assert (
        "l4t_initrd_flash.sh failed with status 3"
        in invoke_cli(*station.command, "--yes", expected_exit_code=1).stderr
    )


def test_login_account_has_ssh_key_and_no_password(create_station):
    station = create_station()
    station.stub_install_script()
    subprocess.run(
        [require_tool("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "$(a) 'b'", "-f", "id"],
        check=True,
    )
    for _ in range(2):
        invoke_cli(*station.command, "--user", "ada", "--ssh-key", "id.pub", "--yes")
    assert (station.root / "etc/shadow").read_text().count("ada:*:") == 1
    assert not [path for path in (station.root / "etc").glob("shadow*") if "timestamp" in path.read_text()]
    assert (station.root / "home/ada/.ssh/authorized_keys").read_text() == Path("id.pub").read_text()


def test_missing_packages_are_installed_with_image_apt(create_station):
    station = create_station()
    root, sources = station.root, "etc/apt/sources.list.d/nvidia-l4t-apt-source.list"
    for file in [
        "/bin/sh",
        *(word for word in subprocess.check_output(["ldd", "/bin/sh"], text=True).split() if word[0] == "/"),
    ]:
        write_file(root, file[1:], Path(file).read_bytes(), 0o755)
    write_file(root, "usr/bin/apt-get", APT_GET_SCRIPT, 0o755)
    write_file(root, sources, "deb https://example.invalid/<SOC> r36.4 main\n")
    (root / "etc/resolv.conf").symlink_to("../run/resolv.conf")
    (root / "usr/sbin/mosquitto").unlink()
    for name in ("proc", "dev"):
        (root / name).mkdir()
    invoke_cli(*station.command, "--add-packages", "--yes")
    assert "install --yes --no-install-recommends mosquitto\n" in (root / "apt.log").read_text()
    assert "/t234 " in (root / sources).read_text()
    assert (root / "etc/resolv.conf").is_symlink()
    assert not [*(root / "dev").iterdir(), *root.glob("usr/sbin/policy*"), *root.glob("opt/nvidia/*/.*")]
    assert len(station.read_calls()) == 1
