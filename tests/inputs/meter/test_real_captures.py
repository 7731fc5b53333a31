"""Compares the meter with tshark and Zeek on the public captures."""

import subprocess
from collections import Counter

import numpy as np

from edgeward.inputs.readers.sources import InputSource, read_source
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from support.commands import require_tool

# Dissecting beyond IP is slow, and would also match the IP headers that ICMP errors quote.
DISABLED_DISSECTORS = [f"--disable-protocol={name}" for name in ("tcp", "udp", "icmp", "icmpv6", "gre")]
FIELD_FLAGS = ["-Tfields", "-Eoccurrence=f", "-eframe.interface_id", "-eip.len", "-eipv6.plen"]


def read_flow_rows(path, rejections=None):
    return FlowBatch.concatenate_batches(
        list(read_source(InputSource(path), rejections or RejectionCounter()))
    ).rows


def test_packet_and_byte_totals_match_tshark(data_directory, tmp_path):
    """Merge all captures into one file, because tshark is slow to start."""
    # mergecap cannot read zip archives.
    captures = sorted(path for path in data_directory.rglob("*.pcap*") if path.suffix != ".zip")
    merged = tmp_path / "merged.pcapng"
    subprocess.run([require_tool("mergecap"), "-a", "-w", merged, *captures], check=True)
    counts = subprocess.check_output(
        [require_tool("capinfos"), "-TrcM", *captures], text=True, stderr=subprocess.DEVNULL
    )
    command = [
        require_tool("tshark"),
        "-nr",
        merged,
        "-oip.defragment:0",
        "-oipv6.defragment:0",
        *DISABLED_DISSECTORS,
        *FIELD_FLAGS,
    ]
    lines = iter(subprocess.check_output(command, text=True).splitlines())
    assert captures
    for path, count in zip(captures, counts.splitlines(), strict=True):
        frames = [next(lines).split("\t") for _ in range(int(count.split("\t")[-1]))]
        sizes = [int(v4) if v4 else int(v6) + 40 for _, v4, v6 in frames if v4 or v6]
        rejections = RejectionCounter()
        rows = read_flow_rows(path, rejections)
        totals = [(rows[f"src_{unit}"] + rows[f"dst_{unit}"]).sum() for unit in ("pkts", "bytes")]
        assert totals == [len(sizes), sum(sizes)], path
        assert rejections.skipped.total() == len(frames) - len(sizes), path


def sum_by_connection(rows):
    """Return the packet and byte totals in each direction, keyed by five-tuple."""
    totals = Counter()
    for row in rows:
        five_tuple = (
            row["src_ip"].tobytes(),
            row["src_port"],
            row["dst_ip"].tobytes(),
            row["dst_port"],
            row["proto"],
        )
        totals[five_tuple] += np.array(row[["src_pkts", "dst_pkts", "src_bytes", "dst_bytes"]].tolist())
    return totals


def test_connection_totals_match_zeek(data_directory):
    actual = sum_by_connection(
        read_flow_rows(data_directory / "iot23/pcap/CTU-IoT-Malware-Capture-34-1.irc.pcap")
    )
    expected = sum_by_connection(
        read_flow_rows(data_directory / "iot23/CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz")
    )
    assert len(actual) == 4055
    assert actual.keys() <= expected.keys()
    assert [five_tuple for five_tuple in actual if (actual[five_tuple] != expected[five_tuple]).any()] == []
