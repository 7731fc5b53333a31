"""The serialized form of a flow batch, which the journal, snapshots and the external sort store."""

import msgspec
import numpy as np

from edgeward.records.flow_batch import FLOW_DTYPE, FlowBatch

_ROW_LAYOUT = [  # each field's name, dtype, shape and offset
    (name, FLOW_DTYPE[name].base.str, FLOW_DTYPE[name].shape, FLOW_DTYPE.fields[name][1])  # type: ignore[index]
    for name in FLOW_DTYPE.names  # type: ignore[union-attr]
]


class PackedFlowBatch(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A flow batch as bytes, with its row layout so that a release that adds a field can still read it."""

    fields: list[tuple[str, str, tuple[int, ...], int]] = msgspec.field(name="fields")  # as in _ROW_LAYOUT
    row_bytes: int = msgspec.field(name="row_bytes")
    rows: bytes = msgspec.field(name="rows")
    numbers: dict[str, bytes] = msgspec.field(name="numbers")  # the optional float64 columns
    objects: dict[str, list] = msgspec.field(name="objects")  # the other optional columns

    @classmethod
    def from_batch(cls, flows: FlowBatch) -> "PackedFlowBatch":
        """Serialize `flows`, whose numeric optional columns must be float64."""
        numbers = {name: column.tobytes() for name, column in flows.extra.items() if column.dtype != object}
        objects = {name: column.tolist() for name, column in flows.extra.items() if column.dtype == object}
        rows = flows.rows.view((np.void, FLOW_DTYPE.itemsize)).tobytes()
        return cls(_ROW_LAYOUT, FLOW_DTYPE.itemsize, rows, numbers, objects)

    def to_batch(self) -> FlowBatch:
        """Deserialize the batch, converting its rows to the current layout."""
        flows = FlowBatch(self._unpack_rows())
        flows.extra.update({name: np.frombuffer(content) for name, content in self.numbers.items()})
        flows.extra.update({name: np.fromiter(items, object) for name, items in self.objects.items()})
        return flows

    def _unpack_rows(self) -> np.ndarray:
        if (self.fields, self.row_bytes) == (_ROW_LAYOUT, FLOW_DTYPE.itemsize):
            return np.frombuffer(bytearray(self.rows), FLOW_DTYPE)
        rows = FlowBatch.create_zeroed(len(self.rows) // self.row_bytes).rows
        for name, dtype, shape, offset in self.fields:
            layout = {"names": [name], "formats": [(dtype, shape)], "offsets": [offset]}
            rows[name] = np.frombuffer(self.rows, layout | {"itemsize": self.row_bytes})[name]  # type: ignore[call-overload]
        return rows
