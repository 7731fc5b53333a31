"""Reads LUFlow, in which `out` is what the source sent and each address is an autonomous system number."""

import numpy as np

from edgeward.inputs.readers.tabular.cells import CellReader
from edgeward.inputs.readers.tabular.fields import FieldSource
from edgeward.inputs.readers.tabular.table_format import TableFormat

_HOME_ASN = 786  # Janet, the network of the university that recorded the data


def _map_asns_to_addresses(cells: CellReader, column: str) -> np.ndarray:
    """Return one address per autonomous system: private for _HOME_ASN, and reserved for all others."""
    asns = cells.read_counts(column)
    cells.reject_cells((asns < 0) | (asns >= 2**27), column, "is not the number of an autonomous system")
    words = np.zeros((len(cells), 4), ">u4")
    words[:, 2] = 0xFFFF  # the IPv4-mapped prefix
    words[:, 3] = np.where(asns == _HOME_ASN, 10 << 24, 240 << 24) + asns.clip(0, 2**27)
    return words.view("V16")[:, 0]


def _read_start_times(cells: CellReader, column: str) -> np.ndarray:
    """Read epoch seconds that are written without a decimal point or the fraction's trailing zeros."""
    digits = cells.read_counts(column)
    return digits / 10 ** (np.floor(np.log10(np.maximum(digits, 1))) - 9)


LUFLOW = TableFormat(
    "LUFlow",
    signature_columns="avg_ipt num_pkts_out num_pkts_in time_start",
    fields={
        "ts": FieldSource("time_start", _read_start_times),
        "src_ip": FieldSource("src_ip", _map_asns_to_addresses),
        "dst_ip": FieldSource("dest_ip", _map_asns_to_addresses),
        "dst_port": "dest_port",
        **{name: name for name in ("duration", "src_port", "proto", "label")},
        "src_pkts": "num_pkts_out",
        "dst_pkts": "num_pkts_in",
        "src_bytes": "bytes_out",
        "dst_bytes": "bytes_in",
    },
    stat_columns="avg_ipt entropy total_entropy",
    byte_layer="payload",
)
