"""Reads any other table, whose columns have the flow record's field names or are mapped by the user."""

from collections.abc import Iterator

from edgeward.inputs.readers.files import InputFile
from edgeward.inputs.readers.tabular.fields import DEFAULT_FIELD_READERS
from edgeward.inputs.readers.tabular.header import (
    MAX_HEADER_LINE_COUNT,
    TableHeader,
    find_header_candidates,
    normalize_column_name,
)
from edgeward.inputs.readers.tabular.table_format import TableFormat
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter


class MappedTableFormat(TableFormat):
    """The fallback format, which has no signature columns."""

    def matches_file(self, file: InputFile) -> bool:
        """Return whether `file` is a table. Raise InputError if a required field has no column."""
        return super().matches_file(file) and bool(
            self._resolve_fields(self._create_context(file, RejectionCounter()))
        )

    def find_header(self, file: InputFile) -> TableHeader | None:
        """Return the line with the most expected columns, or else the first line of a rectangular table."""
        expected_keys = set(
            map(normalize_column_name, [*DEFAULT_FIELD_READERS, *file.read_options.column_map.values()])
        )

        def count_matches(header: TableHeader) -> int:
            return len(expected_keys & header.index_by_name().keys())

        candidates = [
            header
            for header in find_header_candidates(file)
            if all(map(str.isprintable, header.column_names))
        ]
        best = max(candidates, key=count_matches, default=None)
        if best is not None and count_matches(best):
            return best
        return _find_rectangular_table_header(candidates, file)

    def read_flows(self, file: InputFile, rejections: RejectionCounter) -> Iterator[FlowBatch]:
        """Read the flows of `file`, with a note for each port or duration that has no column."""
        resolved_fields = self._resolve_fields(self._create_context(file, rejections))
        fields = resolved_fields.keys() | file.read_options.column_map.keys()
        for field in ("src_port", "dst_port", "end" if "end" in fields else "duration"):
            if field not in fields:
                rejections.add_note(
                    f"{file.name}: no column for {field}, so it is 0. Name one with --map {field}=COLUMN."
                )
        return super().read_flows(file, rejections)


def _find_rectangular_table_header(candidates: list[TableHeader], file: InputFile) -> TableHeader | None:
    """Return the candidate with the most non-empty cells, if most lines of `file` have its column count."""
    widest = max(candidates, key=lambda header: sum(map(bool, header.column_names)), default=None)
    if widest is None or not widest.delimiter:
        return widest
    match_count = sum(len(header.column_names) == len(widest.column_names) for header in candidates)
    return widest if 2 * match_count > min(sum(map(bool, file.head_lines)), MAX_HEADER_LINE_COUNT) else None


MAPPED_TABLE = MappedTableFormat("any table, with --map", "", {name: name for name in DEFAULT_FIELD_READERS})
