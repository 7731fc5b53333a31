"""The public captures, and their split into tuning and held-out sets, fixed before any was scored."""

import gzip
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeward.inputs.readers.sources import InputSource, read_in_time_order
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from edgeward.schemas.traffic_classes import map_label_to_class

# A capture is in the tuning set if its path contains one of these. A vendor's devices are all in one set.
TUNING_SUBSTRINGS = (
    *("blink", "schlage"),
    *("360_camera", "biu_speaker", "hichip", "ihorn", "tcl_gateway", "wiz_led", "Honeypot-Capture-4-1"),
    *("/Aria", "/Edimax", "/HomeMatic", "/Hue", "/Lightify", "/Smarter", "/iKettle", "/Withings"),
    *("mqttset/benign", "nmap_scan", "ssh_bruteforce", "http_dos", "synflood.spoofed", "amp.dns", "slowite"),
    *("mqttset/flood", "mqttset/bruteforce", "Capture-34-1"),
)
# Glob patterns under the data directory.
BENIGN_WEEKS = ("benign_week/*",)
BENIGN_DAYS = ("benign_iotensemble/*",)
HONEYPOTS = ("iot23/*Honeypot*", "iot23/pcap/*Honeypot*")
HARD_BENIGN_CASES = ("benign_iot_sentinel/*/*", "mqttset/benign*", "modbus_cset2016/*.pcap")
OVERT_ATTACKS = ("lab_attacks/*", "stopddos/*", "cic_ddos2019/*SynFlood*", "mqttset/slowite*")
SUBTLE_ATTACKS = ("mqttset/flood*", "mqttset/malariados*", "mqttset/bruteforce*", "cic_ddos2019/*WebDDoS*")
INFECTED_DEVICES = ("iot23/*Capture-34-1*", "iot23/*Capture-8-1*", "iot23/*Capture-20-1*")


class Capture(NamedTuple):
    """The flows of one capture file, or of one directory of them."""

    name: str  # the path under the data directory
    is_tuning: bool
    flows: FlowBatch

    @property
    def duration_days(self) -> float:
        return float(self.flows.end_times.max() - self.flows.rows["ts"].min()) / 86_400

    def select_class(self, class_name: str) -> Capture:
        """Return the capture with only the flows that its publisher labelled as `class_name`."""
        mask = np.array([map_label_to_class(label) == class_name for label in self.flows.get_column("label")])
        return self._replace(flows=self.flows[mask])


def load_captures(data_directory: Path, patterns: tuple[str, ...], tuning_only: bool) -> list[Capture]:
    """Return a capture for each file or directory that matches `patterns`. Exit if one has no match."""
    captures = []
    for pattern in patterns:
        if not (paths := sorted(data_directory.glob(pattern))):
            raise SystemExit(f"no file matches {data_directory / pattern}")
        for path in paths:
            name = path.relative_to(data_directory).as_posix()
            is_tuning = any(substring in name for substring in TUNING_SUBSTRINGS)
            if is_tuning or not tuning_only:
                captures.append(Capture(name, is_tuning, _read_flows(path)))
    return captures


def _read_flows(path: Path) -> FlowBatch:
    """Return the flows of a file or directory. If a file has packet labels, use only its benign packets."""
    labels_path = path.with_name(f"{path.stem}_labeled.csv.gz")
    with tempfile.TemporaryDirectory() as directory:
        if labels_path.exists():
            benign_path = Path(directory, "benign.pcap")
            benign_path.write_bytes(_filter_benign_packets(path, labels_path))
            path = benign_path
        sources = [InputSource(file) for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
        return FlowBatch.concatenate_batches(list(read_in_time_order(sources, RejectionCounter())))


def _filter_benign_packets(capture_path: Path, labels_path: Path) -> bytes:
    """Return a little-endian pcap file with only the packets whose `number;label` line has the label 0."""
    content, start = capture_path.read_bytes(), 24  # the size of the file header
    chunks = [content[:start]]
    for line in gzip.decompress(labels_path.read_bytes()).split():
        (captured_length,) = struct.unpack_from("<I", content, start + 8)
        stop = start + 16 + captured_length  # after the 16-byte record header
        if line.endswith(b";0"):
            chunks.append(content[start:stop])
        start = stop
    return b"".join(chunks)
