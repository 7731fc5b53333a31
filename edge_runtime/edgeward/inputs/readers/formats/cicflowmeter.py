"""Reads CICFlowMeter's tables in each header style: CIC-IDS2017, its corrected release, and CIC-IDS2018."""

import re
from functools import lru_cache, partial

import numpy as np

from edgeward.inputs.readers.tabular.cells import CellReader
from edgeward.inputs.readers.tabular.fields import FieldSource, read_protocols
from edgeward.inputs.readers.tabular.header import normalize_column_name
from edgeward.inputs.readers.tabular.table_format import TableFormat
from edgeward.records.protocols import ETHERNET_HEADER_BYTES, TCP, UDP

_MIN_FRAME_BYTES = ETHERNET_HEADER_BYTES + 28  # an empty UDP datagram
_DISTRIBUTIONS = "fwd_pkt_len bwd_pkt_len pkt_len flow_iat fwd_iat bwd_iat active idle"
_DIRECTIONAL_COLUMNS = """
total_len_{}_pkts {}_iat_total {}_psh_flags {}_urg_flags {}_rst_flags {}_header_len {}_pkts_s {}_seg_size_avg
{}_bytes_bulk_avg {}_pkts_bulk_avg {}_bulk_rate_avg subflow_{}_pkts subflow_{}_bytes {}_init_win_bytes
"""
_STAT_COLUMNS = [
    *(
        f"{name}_{statistic}"
        for name in _DISTRIBUTIONS.split()
        for statistic in ("min", "max", "mean", "std")
    ),
    *(name.format(direction) for name in _DIRECTIONAL_COLUMNS.split() for direction in ("fwd", "bwd")),
    *(f"{flag}_flag_count" for flag in ("fin", "syn", "rst", "psh", "ack", "urg", "cwr", "ece")),
    *("flow_bytes_s", "flow_pkts_s", "pkt_len_var", "down_up_ratio", "pkt_size_avg", "fwd_act_data_pkts"),
    *("fwd_seg_size_min", "icmp_code", "icmp_type", "total_tcp_flow_time"),
]
_COLUMNS = [*_STAT_COLUMNS, "src_ip", "src_port", "dst_ip", "dst_port", "total_fwd_pkts", "total_bwd_pkts"]

# The header styles differ in their abbreviations and word order, so a column is identified by its tokens.
_SPELLINGS_BY_TOKEN = {
    "": "of",
    "src": "source",
    "dst": "destination",
    "fwd": "forward",
    "bwd": "backward",
    "total": "tot(al)?",
    "pkt": "(packet|pkt)(s(?!ize|td))?",
    "len": "length",
    "bytes": "byts",
    "count": "cnt",
    "var": "variance",
    "avg": "average",
    "seg": "segment",
    "bulk": "blk|b(?=avg)",
    "cwr": "cwe",
}
_TOKENS = sorted({token for name in _COLUMNS for token in name.split("_")} - {"pkts"}, key=len, reverse=True)


def _tokenize_key(key: str) -> tuple[str, ...]:
    """Return the sorted tokens of the normalized column name `key`, in their canonical spellings."""
    for token, spellings in _SPELLINGS_BY_TOKEN.items():
        key = re.sub(spellings, token, key)
    return tuple(sorted(re.findall("|".join([*_TOKENS, "."]), key)))


_KEYS_BY_TOKENS = {_tokenize_key(key): key for key in map(normalize_column_name, _COLUMNS)}


@lru_cache(maxsize=1024)
def _canonicalize_key(key: str) -> str:
    return _KEYS_BY_TOKENS.get(_tokenize_key(key), key) if key[:1].isalpha() and len(key) < 40 else key


def _infer_protocols(cells: CellReader, _: str = "") -> np.ndarray:
    """Read the protocols. MachineLearningCSV has no such column, but only TCP flows have a window size."""
    if "Protocol" in cells:
        return read_protocols(cells, "Protocol")
    return np.where(cells.read_numbers("fwd_init_win_bytes") >= 0, TCP, UDP)


def _is_pypi_variant(cells: CellReader) -> bool:
    """Detect PyPI's cicflowmeter, which counts whole frames, and whose two mean packet sizes are equal."""
    columns = ("pkt_len_min", "pkt_len_mean", "pkt_size_avg")
    if "Flow ID" in cells or not all(column in cells for column in ("src_ip", *columns)):
        return False
    min_lengths, mean_lengths, mean_sizes = (cells.read_numbers(column, 0) for column in columns)
    is_match = (min_lengths >= _MIN_FRAME_BYTES) & np.isclose(mean_lengths, mean_sizes, rtol=1e-3)
    return bool(is_match[cells.valid_mask].all())


def _compute_ip_bytes(direction: str, cells: CellReader, payload_column: str) -> np.ndarray:
    """Add IP and transport headers to the payload bytes of `direction`, "fwd" or "bwd".

    The meter's header byte count can overflow, and is wrong except for TCP, so it is used only if plausible.
    """
    packets, is_tcp = cells.read_optional_counts(f"total_{direction}_pkts"), _infer_protocols(cells) == TCP
    if _is_pypi_variant(cells):
        return cells.read_counts(payload_column) - ETHERNET_HEADER_BYTES * packets
    header_column = f"{direction}_header_len"
    header_bytes = cells.read_optional_counts(header_column) if header_column in cells else 0 * packets
    is_plausible = is_tcp & (header_bytes >= 20 * packets) & (header_bytes <= 60 * packets)
    transport_bytes = np.where(is_plausible, header_bytes, np.where(is_tcp, 20, 8) * packets)
    ip_header_bytes = np.where(cells.match_pattern("src_ip", ":"), 40, 20) if "src_ip" in cells else 20
    return cells.read_counts(payload_column) + ip_header_bytes * packets + transport_bytes


def _read_durations(cells: CellReader, column: str) -> np.ndarray:
    """Return seconds. Two reordered packets give a slightly negative duration, which becomes 0."""
    seconds = (values := cells.read_numbers(column, is_integer=True)) / 1e6
    if "flow_pkts_s" in cells and _is_pypi_variant(cells):  # its later releases write seconds
        packets = cells.read_optional_counts("total_fwd_pkts") + cells.read_optional_counts("total_bwd_pkts")
        seconds = np.where(values * cells.read_numbers("flow_pkts_s", 0) < 1000 * packets, values, seconds)
    return np.where(seconds > -0.001, np.maximum(seconds, 0), seconds)


CICFLOWMETER = TableFormat(
    "CICFlowMeter",
    signature_columns="flow_duration total_fwd_pkts total_len_fwd_pkts",
    fields={
        "ts": "Timestamp",
        "duration": FieldSource("flow_duration", _read_durations),
        **{name: name for name in ("src_ip", "src_port", "dst_ip", "dst_port", "label")},
        "proto": ["Protocol", FieldSource("fwd_init_win_bytes", _infer_protocols)],
        "src_pkts": "total_fwd_pkts",
        "dst_pkts": "total_bwd_pkts",
        "src_bytes": FieldSource("total_len_fwd_pkts", partial(_compute_ip_bytes, "fwd")),
        "dst_bytes": FieldSource("total_len_bwd_pkts", partial(_compute_ip_bytes, "bwd")),
    },
    stat_columns=" ".join(_STAT_COLUMNS),
    canonicalize_key=_canonicalize_key,
    has_cic_dates=True,
)
