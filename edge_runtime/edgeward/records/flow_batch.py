"""A batch of flows, stored as NumPy arrays."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

FLOW_DTYPE = np.dtype(
    [
        ("ts", "f8"),  # start time, in epoch seconds
        ("duration", "f8"),  # seconds
        (
            "age",
            "f8",
        ),  # seconds that the connection had been open at `ts`; positive in a meter's later reports
        ("src_ip", "u1", 16),
        ("dst_ip", "u1", 16),
        ("src_pkts", "i8"),
        ("dst_pkts", "i8"),
        ("src_bytes", "i8"),  # counted at the IP layer
        ("dst_bytes", "i8"),
        ("src_mac", "i8"),  # 0 if unknown
        ("dst_mac", "i8"),
        ("src_port", "u2"),
        ("dst_port", "u2"),
        ("src_flags", "i2"),  # the union of the TCP flags sent, or UNKNOWN_FLAGS
        ("dst_flags", "i2"),
        ("proto", "u1"),
    ],
    align=True,
)
UNKNOWN_FLAGS = -1
STATS_PREFIX = "stats."  # of the numeric columns in `FlowBatch.extra`

# NumPy copies an opaque row in one operation, but a structured row field by field.
_OPAQUE_ROW_DTYPE = np.dtype((np.void, FLOW_DTYPE.itemsize))


@dataclass(frozen=True, slots=True)
class FlowBatch:
    """Flows in columnar form.

    `rows`, FLOW_DTYPE [n], has the fields of every flow. `extra` has the optional columns, each [n]:
    `service`, `dst_name` and `label` (str) and `head` (bytes), which are None where absent, and
    `stats.<name>` (float64), which is NaN where absent.
    """

    rows: np.ndarray
    extra: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def create_zeroed(cls, count: int) -> "FlowBatch":
        """Return `count` flows whose TCP flags are unknown and whose other fields are 0."""
        rows = np.zeros(count, FLOW_DTYPE)
        rows["src_flags"] = rows["dst_flags"] = UNKNOWN_FLAGS
        return cls(rows)

    @classmethod
    def concatenate_batches(cls, batches: Sequence["FlowBatch"]) -> "FlowBatch":
        """Concatenate `batches`, with the union of their optional columns. A single batch is not copied."""
        if len(batches) <= 1:
            return batches[0] if batches else cls.create_zeroed(0)
        names = dict.fromkeys(name for batch in batches for name in batch.extra)
        return cls(
            np.concatenate([batch.rows.view(_OPAQUE_ROW_DTYPE) for batch in batches]).view(FLOW_DTYPE),
            {name: np.concatenate([batch.get_column(name) for batch in batches]) for name in names},
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice | np.ndarray) -> "FlowBatch":
        rows = self.rows.view(_OPAQUE_ROW_DTYPE)[selection].view(FLOW_DTYPE)
        return FlowBatch(rows, {name: column[selection] for name, column in self.extra.items()})

    @property
    def end_times(self) -> np.ndarray:
        """The time at which each flow ended, in epoch seconds."""
        return self.rows["ts"] + self.rows["duration"]

    def get_column(self, name: str) -> np.ndarray:
        """Return the optional column `name`, filled with NaN or None if the batch does not have it."""
        if name in self.extra:
            return self.extra[name]
        return np.full(len(self), np.nan) if name.startswith(STATS_PREFIX) else np.full(len(self), None)

    def get_presence_mask(self, name: str) -> np.ndarray:
        """Return a mask of the flows that have a value in the optional column `name`."""
        column = self.get_column(name)
        return ~np.isnan(column) if name.startswith(STATS_PREFIX) else column != None  # noqa: E711

    def with_label(self, label: str) -> "FlowBatch":
        """Return a batch that shares `rows`, and in which every flow has `label`."""
        return self.with_column("label", np.full(len(self), label, object))

    def with_column(self, name: str, column: np.ndarray) -> "FlowBatch":
        """Return a batch that shares `rows`, with the optional column `name` added or replaced."""
        return FlowBatch(self.rows, {**self.extra, name: column})

    def select_columns(self, names: Collection[str]) -> "FlowBatch":
        """Return a batch that shares `rows`, with only the optional columns in `names`."""
        return FlowBatch(self.rows, {name: column for name, column in self.extra.items() if name in names})

    def sort_by_end_time(self) -> "FlowBatch":
        """Return a copy in stable order of end time, which is when a meter can first report a flow."""
        return self[np.argsort(self.end_times, kind="stable")]
