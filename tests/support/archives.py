"""Read the archives in tests/stored with no Edgeward code, and compare their content value by value."""

import io
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import zstandard

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "stored"
_FLOAT_TYPES = ("<f4", "<f8")


def extract_archive(name: str, output_directory: Path) -> Path:
    """Extract the archive `name` and return `output_directory`."""
    with zipfile.ZipFile(ARCHIVE_DIRECTORY / name) as archive:
        archive.extractall(output_directory)
    return output_directory


def read_database(path: Path) -> dict[str, Any]:
    """Return the schema and the three tables of a state database, decoded with no type information."""
    with closing(sqlite3.connect(path)) as connection:
        snapshot_rows = connection.execute("SELECT path, is_array, content FROM snapshot").fetchall()
        journal_rows = connection.execute("SELECT content FROM journal").fetchall()
        outbox_rows = connection.execute("SELECT id, topic, content FROM outbox").fetchall()
        schema = connection.execute("SELECT sql FROM sqlite_master ORDER BY name").fetchall()
    return {
        "schema": schema,
        "snapshot": {
            key: np.load(io.BytesIO(_decompress_frame(frame))) if is_array else _decode_frame(frame)
            for key, is_array, frame in sorted(snapshot_rows)
        },
        "journal": [_decode_frame(frame) for (frame,) in journal_rows],
        "outbox": [
            (row_id, topic, msgspec.json.decode(_decompress_frame(frame)))
            for row_id, topic, frame in outbox_rows
        ],
    }


def _decompress_frame(frame: bytes) -> bytes:
    """Return the content of a Zstandard frame, which may not declare its size."""
    return zstandard.ZstdDecompressor().decompressobj().decompress(frame)


def assert_same_values(actual: Any, expected: Any, tolerance: float = 0.0, path: str = "$") -> None:
    """Assert that two decoded values have the same keys in the same order, types, dtypes and values.

    `tolerance` is the error allowed in floats, for values that depend on the CPU.
    """
    if isinstance(expected, float) or isinstance(actual, float):  # a float field may be written as an int
        _assert_same_floats(actual, expected, tolerance, path)
        return
    assert type(actual) is type(expected), path
    match expected:
        case dict():
            assert list(actual) == list(expected), path
            for key in expected:
                assert_same_values(actual[key], expected[key], tolerance, f"{path}.{key}")
        case [str(column_type), bytes()] if column_type in _FLOAT_TYPES:  # a column of the baseline
            columns = [np.frombuffer(content, dtype) for dtype, content in (actual, expected)]
            _assert_same_arrays(*columns, tolerance, path)
        case list() | tuple():
            assert len(actual) == len(expected), path
            for index, item in enumerate(expected):
                assert_same_values(actual[index], item, tolerance, f"{path}[{index}]")
        case np.ndarray():
            _assert_same_arrays(actual, expected, tolerance, path)
        case _:
            assert actual == expected, path


def assert_values_retained(actual: Any, expected: Any, tolerance: float = 0.0) -> None:
    """Assert that `actual` has every value of `expected`. It may have additional struct and dtype fields."""
    assert_same_values(_remove_added_fields(actual, expected), expected, tolerance)


def _remove_added_fields(actual: Any, expected: Any) -> Any:
    match actual, expected:
        case dict(), dict():
            return {
                key: _remove_added_fields(actual[key], expected[key]) for key in actual if key in expected
            }
        case list(), list() if len(actual) == len(expected):
            return list(map(_remove_added_fields, actual, expected, strict=True))
        case np.ndarray(), np.ndarray() if actual.dtype.names and expected.dtype.names:
            return actual[list(expected.dtype.names)].astype(expected.dtype)
    return actual


def _assert_same_arrays(actual: np.ndarray, expected: np.ndarray, tolerance: float, path: str) -> None:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
    if expected.dtype.names:
        for name in expected.dtype.names:
            _assert_same_arrays(actual[name], expected[name], tolerance, f"{path}.{name}")
    elif expected.dtype.kind == "f":
        _assert_same_floats(actual, expected, tolerance, path)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=path)


def _assert_same_floats(actual: Any, expected: Any, tolerance: float, path: str) -> None:
    # A float64 may be an epoch timestamp, in which a relative error of `tolerance` would be days.
    relative_tolerance = tolerance if np.asarray(expected).dtype == np.float32 else tolerance * 1e-6
    np.testing.assert_allclose(actual, expected, rtol=relative_tolerance, atol=tolerance, err_msg=path)


def _decode_frame(frame: bytes) -> Any:
    return msgspec.msgpack.decode(_decompress_frame(frame))
