"""Measure the flow meter against nfstream, which runs with dissection off and statistics on.

Each meter runs in a child process: once as a warm-up, and then timed. The lowest CPU time is reported.
"""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.public_data import get_data_directory
from edgeward.inputs.meter.frames import parse_frame_blocks
from edgeward.inputs.meter.pcap import FILE_HEADER_BYTES, PACKET_HEADER_BYTES, PcapParser
from edgeward.inputs.readers.sources import InputSource, read_source
from edgeward.records.conversion import encode_json_lines
from edgeward.records.rejections import RejectionCounter

MeterFunction = Callable[[str], None]  # meters the capture at a path

BENIGN_CAPTURE = "benign_iotensemble/biu_speaker/2020-11-24.pcap"
FLOOD_CAPTURE = "stopddos/pkt.TCP.synflood.spoofed.pcap"
MIXED_CAPTURE = "iot23/pcap/CTU-Honeypot-Capture-4-1.Philips-Hue-Bridge.pcap"

# (name in the table, capture, copy count)
THROUGHPUT_CASES = (("benign", BENIGN_CAPTURE, 1), ("flood", FLOOD_CAPTURE, 1), ("long", MIXED_CAPTURE, 120))
MEMORY_CASES = (("long", MIXED_CAPTURE, 120), ("flood", FLOOD_CAPTURE, 27))  # about a million packets each


def benchmark_throughput() -> Iterator[dict[str, object]]:
    """Yield both meters' packets per CPU second, for each capture and each kind of output."""
    data_directory = get_data_directory()
    with tempfile.TemporaryDirectory() as directory:
        for name, capture, copy_count in THROUGHPUT_CASES:
            path, packet_count = _write_repeated_capture(
                data_directory / capture, copy_count, Path(directory)
            )
            run_count = 3 if copy_count == 1 else 1
            for output_kind, meters in (
                ("in memory", (run_edgeward_in_memory, run_nfstream_in_memory)),
                ("as text", (run_edgeward_to_text, run_nfstream_to_text)),
            ):
                edgeward_seconds, nfstream_seconds = (
                    _measure_in_child(meter, path, run_count)[0] for meter in meters
                )
                yield {
                    "capture": name,
                    "packets": packet_count,
                    "records": output_kind,
                    "packets per CPU second": int(round(packet_count / edgeward_seconds, -3)),
                    "nfstream": int(round(packet_count / nfstream_seconds, -3)),
                    "ratio": round(nfstream_seconds / edgeward_seconds, 1),
                }


def benchmark_memory() -> Iterator[dict[str, object]]:
    """Yield the flow meter's peak memory, on captures of about one million and ten million packets."""
    data_directory = get_data_directory()
    for name, capture, copy_count in MEMORY_CASES:
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as directory:
                path, packet_count = _write_repeated_capture(
                    data_directory / capture, copy_count * scale, Path(directory)
                )
                _, peak_megabytes = _measure_in_child(run_edgeward_in_memory, path, 1)
                yield {
                    "capture": name,
                    "packets": packet_count,
                    "file MB": round(path.stat().st_size / 1e6),
                    "peak resident MB": peak_megabytes,
                }


def run_edgeward_in_memory(path: str) -> None:
    for _ in read_source(InputSource(Path(path)), RejectionCounter()):
        pass


def run_edgeward_to_text(path: str) -> None:
    with Path(os.devnull).open("wb") as output:
        for flows in read_source(InputSource(Path(path)), RejectionCounter()):
            output.write(encode_json_lines(flows))


def run_nfstream_in_memory(path: str) -> None:
    for _ in _create_nfstreamer(path):
        pass


def run_nfstream_to_text(path: str) -> None:
    _create_nfstreamer(path).to_csv(os.devnull)


def _create_nfstreamer(path: str) -> Any:
    from nfstream import NFStreamer  # imported here, so that it does not count towards Edgeward's memory

    return NFStreamer(path, n_dissections=0, statistical_analysis=True, n_meters=1, accounting_mode=1)


def _write_repeated_capture(capture_path: Path, copy_count: int, output_directory: Path) -> tuple[Path, int]:
    """Write consecutive copies of an Ethernet capture, each with different IPv4 addresses.

    Return the path of the new file and its packet count.
    """
    (block,) = parse_frame_blocks(PcapParser(), [capture_path.read_bytes()])
    data, frame_offsets = block.data.copy(), block.frames["start"]
    output_path = output_directory / f"{copy_count}-{capture_path.name}"
    timestamp_offsets = frame_offsets[:, None] - PACKET_HEADER_BYTES + np.arange(4)
    timestamps = data[timestamp_offsets].view("<u4")  # whole seconds
    duration_seconds = int(np.ptp(block.frames["time"])) + 1
    is_ipv4 = (data[frame_offsets + 12] == 8) & (data[frame_offsets + 13] == 0)  # EtherType 0x0800
    ipv4_offsets = frame_offsets[is_ipv4]
    with output_path.open("wb") as file:
        file.write(data[:FILE_HEADER_BYTES])
        for copy_index in range(copy_count):
            data[timestamp_offsets] = (timestamps + copy_index * duration_seconds).view(np.uint8)
            # Change the second and third octets of the source and destination addresses.
            for octet_offsets in (ipv4_offsets + 27, ipv4_offsets + 31):
                data[octet_offsets] = block.data[octet_offsets] ^ copy_index % 256
                data[octet_offsets + 1] = block.data[octet_offsets + 1] ^ copy_index // 256
            file.write(data[FILE_HEADER_BYTES:])
    return output_path, len(frame_offsets) * copy_count


def _measure_in_child(meter: MeterFunction, path: Path, run_count: int) -> list[float]:
    """Run `meter` on `path` in a child process. Return its lowest CPU seconds and its peak resident MB."""
    warm_up_path = str(get_data_directory() / MIXED_CAPTURE)
    run_edgeward_in_memory(warm_up_path)  # fills the kernel cache, so that the child compiles nothing
    command = [sys.executable, "-m", __name__, meter.__name__, str(path), str(run_count), warm_up_path]
    # The result is the last line, because nfstream prints a warning when it has only one core.
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def _print_measurement(meter: MeterFunction, path: str, run_count: int, warm_up_path: str) -> None:
    """Time `meter` in this process, and print the result of `_measure_in_child` as JSON."""
    meter(warm_up_path)
    run_seconds = []
    for _ in range(run_count):
        initial_cpu_seconds = _get_cpu_seconds()
        meter(path)
        run_seconds.append(_get_cpu_seconds() - initial_cpu_seconds)
    peak_kibibytes = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps([min(run_seconds), round(int(peak_kibibytes) * 1024 / 1e6)]))


def _get_cpu_seconds() -> float:
    """Return the CPU seconds of this process and its children, because nfstream meters in a child."""
    scopes = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return sum(sum(resource.getrusage(scope)[:2]) for scope in scopes)


if __name__ == "__main__":
    _print_measurement(globals()[sys.argv[1]], sys.argv[2], int(sys.argv[3]), sys.argv[4])
