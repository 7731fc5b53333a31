"""The split into training, validation and test partitions."""

import numpy as np
import pytest

from edgeward.base.errors import InputError
from edgeward.records.flow_batch import FlowBatch
from edgeward_train.config import SplitSettings
from edgeward_train.data.dataset import DatasetOrigin, FlowDataset
from edgeward_train.data.splits import TEST, TRAIN, UNUSED, VALIDATION, split_dataset
from support.training import make_labelled_flows, make_mixed_flows, make_train_config

NO_TIMESTAMPS = DatasetOrigin(missing_fields=frozenset({"times"}))
THREE_FILES = DatasetOrigin(("a.log", "b.log", "c.log"))
LABELS_SORTED_BY_CLASS = ["benign"] * 200 + ["scan"] * 200 + ["dos"] * 200


def split_flows(flows, origin=None, **settings):
    dataset = FlowDataset([flows], make_train_config(), origin or DatasetOrigin())
    return split_dataset(dataset, SplitSettings(**settings), 0)


def assign_to_three_files(flows):
    return flows.with_column("file", np.arange(len(flows)) * 3 // len(flows))


def test_time_split_tests_latest_flows_and_scatters_validation():
    kind, partitions, notes = split_flows(make_mixed_flows(1000))
    assert (kind, notes) == ("time", [])
    assert np.flatnonzero(partitions == TEST).tolist() == list(range(700, 1000))
    validation_indices = np.flatnonzero(partitions == VALIDATION)
    assert 90 <= len(validation_indices) <= 120
    assert validation_indices.min() < 150 < 550 < validation_indices.max()


def test_flows_sorted_by_class_refuse_time_split_and_default_to_time_per_class():
    flows = make_labelled_flows(LABELS_SORTED_BY_CLASS)
    with pytest.raises(InputError, match=r"classes that training lacks \(dos\)"):
        split_flows(flows, by="time", test=0.35)
    kind, partitions, notes = split_flows(flows, test=0.35)
    assert kind == "time-per-class"
    assert "not a field result" in notes[-1]
    assert (partitions == TEST).reshape(3, 200).tolist() == [[False] * 130 + [True] * 70] * 3


@pytest.mark.parametrize("kind", ["time", "capture", "time-per-class", "random"])
def test_only_time_and_capture_splits_are_field_results(kind):
    notes = split_flows(assign_to_three_files(make_mixed_flows()), THREE_FILES, by=kind).notes
    assert ("not a field result" in "".join(notes)) == (kind in ("time-per-class", "random"))


@pytest.mark.parametrize(("final_label", "reason"), [("benign", "one class only"), ("unknown", "no labels")])
def test_auto_split_tests_attack_that_ends_early(final_label, reason):
    flows = make_labelled_flows(["benign", "scan"] * 200 + [final_label] * 200)
    kind, partitions, notes = split_flows(flows)
    assert (kind, set(flows.extra["label"][partitions == TEST])) == ("time-per-class", {"benign", "scan"})
    assert reason in notes[0]
    assert reason in split_flows(flows, by="time").notes[0]
    assert split_flows(flows, test=0).kind == "time"


@pytest.mark.parametrize(
    ("origin", "suggested_kind"),
    [(THREE_FILES, "time-per-class"), (NO_TIMESTAMPS._replace(file_names=THREE_FILES.file_names), "random")],
)
def test_error_suggests_supported_split(origin, suggested_kind):
    flows = assign_to_three_files(make_labelled_flows(LABELS_SORTED_BY_CLASS))
    with pytest.raises(InputError, match=f"Use --split {suggested_kind}"):
        split_flows(flows, origin, by="capture")
    assert split_flows(flows, origin, by=suggested_kind).kind == suggested_kind


def test_single_class_files_default_to_time_per_class():
    flows = assign_to_three_files(make_labelled_flows(LABELS_SORTED_BY_CLASS))
    kind, _, notes = split_flows(flows, THREE_FILES)
    assert kind == "time-per-class"
    assert "Each file holds one class" in notes[0]


@pytest.mark.parametrize(("held_out", "expected_files"), [((), [2]), (("a.*", "b.log"), [0, 1])])
def test_capture_split_holds_out_whole_files(held_out, expected_files):
    flows = assign_to_three_files(make_mixed_flows())
    partitions = split_flows(flows, THREE_FILES, by="capture", held_out=held_out).partitions
    assert ((partitions == TEST) == np.isin(flows.extra["file"], expected_files)).all()


@pytest.mark.parametrize(
    ("origin", "settings", "message"),
    [
        (NO_TIMESTAMPS, {"by": "time"}, "has no timestamps"),
        (None, {"by": "capture"}, "another to test on"),
        (THREE_FILES, {"by": "capture", "held_out": ("d.log",)}, "matches none"),
    ],
)
def test_unsupported_split_is_refused(origin, settings, message):
    with pytest.raises(InputError, match=message):
        split_flows(make_mixed_flows(), origin, **settings)


def test_random_split_removes_duplicates():
    flows = FlowBatch.concatenate_batches([make_mixed_flows(), make_mixed_flows()])
    flows.rows["ts"][600:] += 1000  # synthetic timestamps must not distinguish duplicates
    kind, partitions, _ = split_flows(flows, NO_TIMESTAMPS)
    assert kind == "random"
    assert (partitions == UNUSED).tolist() == [False] * 600 + [True] * 600
    assert (partitions[:100] == TEST).any()
    assert not (split_flows(flows, NO_TIMESTAMPS, keep_duplicates=True).partitions == UNUSED).any()


def test_duplicates_are_detected_across_chunks_with_different_columns():
    chunks = [make_mixed_flows().with_column("stats.ttl", np.ones(600)), make_mixed_flows()]
    dataset = FlowDataset(chunks, make_train_config(), NO_TIMESTAMPS)
    assert (split_dataset(dataset, SplitSettings(), 0).partitions == UNUSED).sum() == 600


@pytest.mark.parametrize("kind", ["time", "random"])
def test_reports_of_one_connection_share_a_partition(kind):
    flows = make_mixed_flows()
    flows.rows["src_ip"], flows.rows["src_port"] = flows.rows["src_ip"][0], np.arange(600) // 8
    flows.rows["age"] = np.arange(600) % 8
    for report_partitions in split_flows(flows, by=kind).partitions.reshape(-1, 8):
        assert set(report_partitions) - {UNUSED} in ({TRAIN}, {VALIDATION}, {TEST})
