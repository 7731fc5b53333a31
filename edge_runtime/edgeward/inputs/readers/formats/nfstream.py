"""Reads nfstream's CSV in its default accounting mode, which counts each packet's link header."""

import numpy as np

from edgeward.inputs.readers.tabular.cells import CellReader
from edgeward.inputs.readers.tabular.fields import FieldSource
from edgeward.inputs.readers.tabular.table_format import TableFormat
from edgeward.records.flow_record import MAX_TEXT_LENGTH

_DIRECTIONS = ("bidirectional", "src2dst", "dst2src")
_DIRECTIONAL_COLUMNS = [
    *(f"{statistic}_{name}" for name in ("ps", "piat_ms") for statistic in ("min", "mean", "stddev", "max")),
    *(f"{flag}_packets" for flag in ("syn", "cwr", "ece", "urg", "ack", "psh", "rst", "fin")),
]


def _convert_milliseconds(cells: CellReader, column: str) -> np.ndarray:
    return cells.read_counts(column) / 1000


def _parse_service(application_name: str) -> str | None:
    return None if application_name in ("", "Unknown") else application_name.lower()[:MAX_TEXT_LENGTH]


NFSTREAM = TableFormat(
    "nfstream",
    signature_columns="src2dst_packets dst2src_packets bidirectional_duration_ms",
    fields={
        "ts": FieldSource("bidirectional_first_seen_ms", _convert_milliseconds),
        "duration": FieldSource("bidirectional_duration_ms", _convert_milliseconds),
        **{
            name: name for name in ("src_ip", "src_port", "dst_ip", "dst_port", "src_mac", "dst_mac", "label")
        },
        "proto": "protocol",
        "src_pkts": "src2dst_packets",
        "dst_pkts": "dst2src_packets",
        "src_bytes": "src2dst_bytes",
        "dst_bytes": "dst2src_bytes",
        "service": FieldSource(
            "application_name", lambda cells, column: cells.map_values(column, _parse_service, object)
        ),
    },
    stat_columns="src2dst_duration_ms dst2src_duration_ms "
    + " ".join(f"{direction}_{name}" for direction in _DIRECTIONS for name in _DIRECTIONAL_COLUMNS),
    byte_layer="link",
)
