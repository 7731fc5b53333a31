"""Every value in a stored baseline, bundle manifest and follower checkpoint is restored."""

import json
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest

from edgeward.base.errors import InputError
from edgeward.config.settings import Settings
from edgeward.detection.baseline.serialization import load_baseline
from edgeward.detection.pipeline import Pipeline
from edgeward.inference.bundle import Bundle
from edgeward.inputs.readers.follower import FollowerCheckpoint
from edgeward.records.stored_dtype import define_stored_dtype, get_stored_dtype
from edgeward.records.translators.event_translator import EventTranslator
from support.archives import assert_same_values, extract_archive
from support.migrations import sort_baseline_rows


@pytest.fixture
def archive_directory(tmp_path: Path) -> Path:
    return extract_archive("state-format-1.zip", tmp_path)


def test_baseline_file_is_reencoded_unchanged(archive_directory):
    path = archive_directory / "baseline.json"
    assert msgspec.json.encode(load_baseline(path)) == path.read_bytes()


def test_baseline_tables_hold_every_stored_value(archive_directory):
    path = archive_directory / "baseline.json"
    expected = json.loads(path.read_bytes())
    limits = json.loads((archive_directory / "devices/state/site.json").read_bytes())["settings"]["limits"]
    pipeline = Pipeline(
        Bundle.read_file(), msgspec.convert({"limits": limits}, Settings), load_baseline(path)
    )
    actual_tables, expected_tables = (
        sort_baseline_rows(msgspec.msgpack.decode(msgspec.msgpack.encode(baseline)))
        for baseline in (pipeline._baseline.serialized, load_baseline(path))
    )
    assert_same_values(actual_tables, expected_tables | {"past": []})  # the alert budget holds the history
    history = pipeline._alert_builder.budget.past_incidents
    actual_history = [
        [past.last_update_time, past.class_name, past.strength, past.incident_id] for past in history
    ]
    assert actual_history == expected["past"] != []


@pytest.mark.parametrize(
    ("stored_text", "replacement", "expected_message"),
    [
        ('"peak_sent"', '"peak"', r"missing columns \['peak_sent'\], unknown columns \['peak'\]"),
        ('"past"', '"history"', "unknown field `history`"),
    ],
)
def test_baseline_with_unknown_key_is_rejected(archive_directory, stored_text, replacement, expected_message):
    path = archive_directory / "baseline.json"
    path.write_text(path.read_text().replace(stored_text, replacement))
    with pytest.raises(InputError, match=expected_message):
        load_baseline(path)


@pytest.mark.parametrize(
    ("archive_name", "pattern", "expected_version"),
    [
        ("format-1.zip", "bundle.zip", "018d30e8b5db"),
        ("state-format-1.zip", "devices/state/bundles/*.zip", "4e4c6dea5c3a"),
        ("state-format-1.zip", "bundles/endpoints.zip", "d392a78f688c"),
        ("state-format-1.zip", "bundles/none.zip", "9e27d57f88ee"),
    ],
)
def test_bundle_is_rewritten_unchanged_and_keeps_its_version(
    tmp_path, archive_name, pattern, expected_version
):
    (path,) = extract_archive(archive_name, tmp_path).glob(pattern)
    bundle = Bundle.read_file(path)
    bundle.write_file(tmp_path / "rewritten.zip")
    assert_same_values(read_members(tmp_path / "rewritten.zip"), read_members(path))
    assert bundle.version == expected_version  # a hash of the encoded manifest


def read_members(path: Path) -> dict[str, object]:
    """Return the content of each file in a bundle, with the manifest parsed as JSON."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return members | {"manifest.json": json.loads(members["manifest.json"])}


def test_follower_state_is_reencoded_unchanged(archive_directory):
    checkpoint = (archive_directory / "follower/checkpoint.json").read_bytes()
    assert msgspec.json.encode(msgspec.json.decode(checkpoint, type=FollowerCheckpoint)) == checkpoint
    translator_state = (archive_directory / "follower/checkpoint.names").read_bytes()
    assert EventTranslator(translator_state).serialize_state() == translator_state


def test_stored_dtype_has_stored_names_and_same_layout():
    dtype = define_stored_dtype({"a": ("flag", "?"), "b": ("timestamps", "f8", 2)})
    rows = np.array([(True, (1.5, 2.5))], dtype)
    stored_rows = rows.view(get_stored_dtype(dtype))
    assert (rows.dtype.names, stored_rows.dtype.names) == (("flag", "timestamps"), ("a", "b"))
    assert stored_rows["b"].tolist() == [[1.5, 2.5]]


def test_structured_dtype_without_stored_names_is_rejected():
    with pytest.raises(TypeError, match="no stored field names"):
        get_stored_dtype(np.dtype([("flag", "?")]))
