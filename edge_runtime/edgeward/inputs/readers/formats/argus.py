"""Reads Argus flows, as printed by `ra` and as stored in the CTU data sets' binetflow files."""

import numpy as np

from edgeward.inputs.readers.tabular.cells import CellReader
from edgeward.inputs.readers.tabular.fields import FieldSource
from edgeward.inputs.readers.tabular.table_format import TableFormat
from edgeward.records.flow_record import MAX_TEXT_LENGTH

_NON_IP_PROTOCOLS = r"(?i)^\s*(r?arp|llc|lldp|man|ipx/spx|loop)\s*$"


def read_argus_ports(cells: CellReader, column: str) -> np.ndarray:
    """Read ports. For a protocol without ports Argus writes hexadecimal, which is cut to 16 bits."""
    ports = cells.read_optional_counts(column)
    if (ports > 65535).any():
        return np.where(cells.match_pattern(column, "0x"), ports % 65536, ports)
    return ports


def _compute_dst_bytes(cells: CellReader, _: str = "") -> np.ndarray:
    return cells.read_counts("TotBytes") - cells.read_counts("SrcBytes")


def _compute_dst_packets(cells: CellReader, src_column: str) -> np.ndarray:
    return cells.read_counts("TotPkts") - cells.read_counts(src_column)


def _estimate_dst_packets(cells: CellReader, total_column: str) -> np.ndarray:
    """Divide the total evenly, unless an endpoint sent no bytes. Binetflow has no count per direction."""
    packets, has_reply = cells.read_counts(total_column), _compute_dst_bytes(cells) > 0
    return np.where(cells.read_counts("SrcBytes") == 0, packets, has_reply * (packets // 2))


def _estimate_src_packets(cells: CellReader, total_column: str) -> np.ndarray:
    return cells.read_counts(total_column) - _estimate_dst_packets(cells, total_column)


def _parse_label(text: str) -> str | None:
    """Reduce a CTU-13 label such as flow=From-Botnet-V42-UDP-DNS to its category. Keep any other label."""
    categories = ("Background", "From-Botnet", "From-Normal")
    if text.startswith("flow="):
        return next((name.removeprefix("From-") for name in categories if name in text), "Background")
    return text[:MAX_TEXT_LENGTH] or None


ARGUS = TableFormat(
    "Argus",
    signature_columns="Proto SrcAddr DstAddr TotPkts TotBytes SrcBytes",
    fields={
        "ts": "StartTime",
        "duration": "Dur",
        "src_ip": "SrcAddr",
        "src_port": FieldSource("Sport", read_argus_ports),
        "dst_ip": "DstAddr",
        "dst_port": FieldSource("Dport", read_argus_ports),
        "proto": "Proto",
        "src_pkts": ["SrcPkts", FieldSource("TotPkts", _estimate_src_packets)],
        "dst_pkts": [
            FieldSource("SrcPkts", _compute_dst_packets),
            FieldSource("TotPkts", _estimate_dst_packets),
        ],
        "src_bytes": "SrcBytes",
        "dst_bytes": FieldSource("TotBytes", _compute_dst_bytes),
        "src_mac": "SrcMac",
        "dst_mac": "DstMac",
        "label": FieldSource("Label", lambda cells, column: cells.map_values(column, _parse_label, object)),
    },
    stat_columns="sTos dTos sTtl dTtl",
    byte_layer="link",
    filter_rows=lambda cells: cells.skip_rows(cells.match_pattern("Proto", _NON_IP_PROTOCOLS)),
)
