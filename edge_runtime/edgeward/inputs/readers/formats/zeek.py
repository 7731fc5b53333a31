"""Reads Zeek's delimited logs: conn.log, with or without IoT-23's labels, and dns.log."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from edgeward.inputs.readers.files import InputFile
from edgeward.inputs.readers.tabular.cells import CellReader
from edgeward.inputs.readers.tabular.fields import FieldSource
from edgeward.inputs.readers.tabular.table_format import TableFormat
from edgeward.records.dns_cache import DnsLookup
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from edgeward.records.translators.event_translator import SKIPPED_DNS_LOOKUPS
from edgeward.records.translators.zeek import parse_history_flags, parse_iot23_label

_ORIGINATOR, _RESPONDER = range(2)  # indices in the result of `parse_history_flags`


def _read_history_flags(endpoint_index: int, cells: CellReader, column: str) -> np.ndarray:
    return cells.map_values(column, lambda history: parse_history_flags(history)[endpoint_index], int)


def _read_separate_labels(cells: CellReader, detail_column: str) -> np.ndarray:
    columns = ["label", detail_column] if "label" in cells else [detail_column]
    return cells.map_values(columns, parse_iot23_label, object)


def _read_joined_labels(cells: CellReader, column: str) -> np.ndarray:
    """Read labels from IoT-23's original layout, which joins its last three columns with three spaces."""
    return cells.map_values(column, lambda text: parse_iot23_label(text.partition("   ")[2]), object)


CONN_LOG = TableFormat(
    "Zeek conn.log",
    signature_columns="id.orig_h id.resp_h orig_pkts",
    fields={
        "ts": "ts",
        # A flow of one packet has no duration.
        "duration": FieldSource("duration", lambda cells, column: cells.read_numbers(column, 0)),
        "src_ip": "id.orig_h",
        "src_port": "id.orig_p",
        "dst_ip": "id.resp_h",
        "dst_port": "id.resp_p",
        "proto": ["ip_proto", "proto"],
        "src_pkts": "orig_pkts",
        "dst_pkts": "resp_pkts",
        "src_bytes": "orig_ip_bytes",
        "dst_bytes": "resp_ip_bytes",
        "src_flags": FieldSource("history", partial(_read_history_flags, _ORIGINATOR)),
        "dst_flags": FieldSource("history", partial(_read_history_flags, _RESPONDER)),
        "src_mac": "orig_l2_addr",
        "dst_mac": "resp_l2_addr",
        "service": "service",
        "label": [
            FieldSource("tunnel_parents label detailed-label", _read_joined_labels),
            FieldSource("detailed-label", _read_separate_labels),
            "label",
        ],
    },
    stat_columns="orig_bytes resp_bytes missed_bytes",
)


class ZeekDnsLogFormat:
    """The InputFormat of dns.log. It has no flows, but supplies `dst_name` to those of the other files."""

    name = "Zeek dns.log"
    _table = TableFormat(name, signature_columns="ts id.orig_h query answers", fields={})
    matches_file, get_preamble = _table.matches_file, _table.get_preamble

    def read_dns_lookups(self, file: InputFile) -> Iterator[DnsLookup]:
        """Yield a lookup for each valid row of `file`."""
        for cells in self._table.read_cells(file, RejectionCounter()):
            texts = (cells.map_values(column, str, object) for column in ("id.orig_h", "query", "answers"))
            columns = [cells.read_timestamps("ts"), *texts]
            rows = zip(*(column[cells.valid_mask] for column in columns), strict=True)
            for timestamp, client_ip, query, answers in rows:
                yield DnsLookup(float(timestamp), client_ip, query, answers.split(","))

    def read_flows(self, file: InputFile, rejections: RejectionCounter) -> Iterator[FlowBatch]:
        """Count the rows of `file` as skipped, and return no flows."""
        rejections.record_skipped(
            SKIPPED_DNS_LOOKUPS, sum(map(len, self._table.read_cells(file, rejections)))
        )
        return iter(())


DNS_LOG = ZeekDnsLogFormat()
