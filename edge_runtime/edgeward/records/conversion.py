"""Converts between flow records, flow batches and JSON lines."""

import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from edgeward.base.addresses import format_ip, format_mac, pack_ip, pack_mac, split_ip_column
from edgeward.records.flow_batch import FLOW_DTYPE, STATS_PREFIX, UNKNOWN_FLAGS, FlowBatch
from edgeward.records.flow_record import DEFAULT_AGE, MAX_FIELD_VALUES, MAX_STAT_COUNT, FlowRecord
from edgeward.records.ip_columns import pack_ip_column
from edgeward.records.rejections import RejectionCounter

_ENCODE_CHUNK_SIZE = 1000  # flows; their Python objects fit in a core's cache
_SIMPLE_STAT_NAME = re.compile(r"[\w .-]+")
_OBJECT_COLUMNS = ("service", "dst_name", "head", "label")
_encode_lines = msgspec.json.Encoder().encode_lines
_pack_row = struct.Struct("=3d32x6q2H2hB7x").pack  # the layout of FLOW_DTYPE, with the IP addresses zeroed


def build_flow_batch(
    records: Sequence[FlowRecord], rejections: RejectionCounter, location: str = ""
) -> FlowBatch:
    """Convert `records` to columns. Count those with an invalid address in `rejections`, at `location`."""
    try:
        flows = FlowBatch(_pack_rows(records))
    except ValueError:
        valid_records = [record for record in records if _validate_addresses(record, rejections, location)]
        return build_flow_batch(valid_records, rejections, location)
    text_columns = {  # a comprehension reads an attribute twice as fast as `attrgetter`
        "service": [record.service for record in records],
        "dst_name": [record.dst_name for record in records],
        "label": [record.label for record in records],
    }
    flows.extra.update({name: _intern_strings(texts) for name, texts in text_columns.items() if any(texts)})
    if any(heads := [record.head for record in records]):
        flows.extra["head"] = np.fromiter(heads, object, len(heads))
    if any([record.stats for record in records]):  # noqa: C419
        stats_by_flow = [record.stats or {} for record in records]
        for name in list(dict.fromkeys(name for stats in stats_by_flow for name in stats))[:MAX_STAT_COUNT]:
            flows.extra[STATS_PREFIX + name] = np.array(
                [stats.get(name) for stats in stats_by_flow], np.float64
            )
    return flows


def build_flow_records(flows: FlowBatch, *, for_json: bool = False) -> list[FlowRecord]:
    """Convert `flows` to records. With `for_json`, `stats` may be a struct that is fit only for encoding."""
    rows = flows.rows
    columns: dict[str, Any] = {name: rows[name].tolist() for name in MAX_FIELD_VALUES}
    for side in ("src", "dst"):
        columns[f"{side}_ip"] = map(format_ip, split_ip_column(rows[f"{side}_ip"]))
        columns[f"{side}_mac"] = map(format_mac, rows[f"{side}_mac"].tolist())
        columns[f"{side}_flags"] = [
            None if flags == UNKNOWN_FLAGS else flags for flags in columns[f"{side}_flags"]
        ]
    columns["age"] = [age or DEFAULT_AGE for age in columns["age"]]
    columns |= {name: flows.get_column(name).tolist() for name in _OBJECT_COLUMNS}
    columns["stats"] = (for_json and _build_stats_structs(flows)) or _build_stats_dicts(flows)
    return list(map(FlowRecord, *(columns[name] for name in FlowRecord.__struct_fields__)))


def encode_json_lines(flows: FlowBatch) -> bytes:
    """Encode `flows` as JSON flow records, one per line."""
    chunks = (flows[start : start + _ENCODE_CHUNK_SIZE] for start in range(0, len(flows), _ENCODE_CHUNK_SIZE))
    return b"".join([_encode_lines(build_flow_records(chunk, for_json=True)) for chunk in chunks])


def _pack_rows(records: Sequence[FlowRecord]) -> np.ndarray:
    """Return `records` as FLOW_DTYPE [n]. Raise ValueError if an address is invalid."""
    packed_rows = [
        _pack_row(
            record.ts,
            record.duration,
            record.age,
            record.src_pkts,
            record.dst_pkts,
            record.src_bytes,
            record.dst_bytes,
            pack_mac(record.src_mac) if record.src_mac else 0,
            pack_mac(record.dst_mac) if record.dst_mac else 0,
            record.src_port,
            record.dst_port,
            UNKNOWN_FLAGS if record.src_flags is None else record.src_flags,
            UNKNOWN_FLAGS if record.dst_flags is None else record.dst_flags,
            record.proto,
        )
        for record in records
    ]
    rows = np.frombuffer(bytearray().join(packed_rows), FLOW_DTYPE)
    rows["src_ip"] = pack_ip_column([record.src_ip for record in records])
    rows["dst_ip"] = pack_ip_column([record.dst_ip for record in records])
    return rows


def _intern_strings(texts: list[str | None]) -> np.ndarray:
    """Return an array in which equal `texts` are one object, so that duplicates are freed while in cache."""
    interned: dict[Any, Any] = {}
    return np.fromiter(map(interned.setdefault, texts, texts), object, len(texts))


def _validate_addresses(record: FlowRecord, rejections: RejectionCounter, location: str) -> bool:
    """Return whether the addresses of `record` are valid, and count it in `rejections` if not."""
    try:
        pack_ip(record.src_ip), pack_ip(record.dst_ip)
        for mac in filter(None, (record.src_mac, record.dst_mac)):
            pack_mac(mac)
    except ValueError as error:
        rejections.record_rejection(error, location)
        return False
    return True


def _build_stats_dicts(flows: FlowBatch) -> list[dict[str, float] | None]:
    """Return each flow's `stats` without its NaNs, or None if it has no values."""
    names = [name.removeprefix(STATS_PREFIX) for name in flows.extra if name.startswith(STATS_PREFIX)]
    if not names:
        return [None] * len(flows)
    rows = np.column_stack([flows.extra[STATS_PREFIX + name] for name in names]).tolist()
    return [
        {name: value for name, value in zip(names, row, strict=True) if value == value} or None
        for row in rows
    ]


def _build_stats_structs(flows: FlowBatch) -> list[Any] | None:
    """Return each flow's `stats` as a struct, which is four times as fast to encode as a dict of floats.

    Return None unless every name is simple and every value is present.
    """
    names = tuple(name.removeprefix(STATS_PREFIX) for name in flows.extra if name.startswith(STATS_PREFIX))
    if not names or not all(map(_SIMPLE_STAT_NAME.fullmatch, names)):
        return None
    floats = np.array([flows.extra[STATS_PREFIX + name] for name in names])  # [names, flows]
    if np.isnan(floats).any():
        return None
    integers = floats.clip(-(2**53), 2**53).astype(np.int64)
    is_integral = (integers == floats).all(axis=1)
    columns = ((integers if is_integral[i] else floats)[i].tolist() for i in range(len(names)))
    return list(map(_define_stats_struct(names), *columns))


@lru_cache(maxsize=16)
def _define_stats_struct(names: tuple[str, ...]) -> type:
    json_names = {f"field_{i}": name for i, name in enumerate(names)}
    return msgspec.defstruct("Stats", list(json_names), rename=json_names, gc=False)
