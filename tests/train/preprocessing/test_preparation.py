"""Feature selection, leakage detection, oversampling and encoding, through `prepare_dataset`."""

import numpy as np
import pytest

from edgeward.base.errors import InputError
from edgeward.features import context
from edgeward.inputs.readers.sources import InputSource
from edgeward.records.flow_batch import FlowBatch
from edgeward_train.data.dataset import DatasetOrigin, read_sources
from edgeward_train.data.samples import UNLABELLED
from edgeward_train.data.splits import TRAIN
from support.training import make_mixed_flows, prepare_flows

NO_TIMESTAMPS = DatasetOrigin(missing_fields=frozenset({"times"}))


def collect_labels(samples):
    labels = np.concatenate([sample.labels for sample in samples])
    return labels[labels != UNLABELLED]


def make_flows_with_ttl_column():
    return make_mixed_flows().with_column("stats.ttl", np.arange(600.0) % 7)


@pytest.mark.parametrize("split_kind", ["time", "random"])
def test_selection_and_scaling_depend_on_training_flows_only(split_kind):
    settings = {"split": {"by": split_kind}, "features": {"context": False}}
    original = prepare_flows(make_mixed_flows(), "dimk-gcn", **settings)
    modified_flows = make_mixed_flows()
    modified_flows.rows["src_bytes"][original.partitions != TRAIN] = 10**12
    assert prepare_flows(modified_flows, "dimk-gcn", **settings).spec == original.spec


def test_each_flow_is_labelled_once_and_test_only_class_is_not_learned():
    flows = make_mixed_flows()
    flows.extra["label"][-5:] = "c2"
    data = prepare_flows(flows)
    assert data.class_names == (*data.spec.classes, "c2")
    assert len(collect_labels([*data.train, *data.validation, *data.test])) == len(flows)
    assert "Only the test part has flows of c2" in data.notes[0]


def test_features_are_included_and_excluded_by_pattern():
    flows = make_flows_with_ttl_column()
    assert "stats.ttl" not in prepare_flows(flows).spec.scaling.names
    spec = prepare_flows(flows, features={"include": ["stats.*", "src_port"], "exclude": ["src_b*"]}).spec
    assert spec.required_fields == ("stats.ttl",)
    assert {"src_port", "src_bytes"} & set(spec.scaling.names) == {"src_port"}
    with pytest.raises(InputError, match="'src_bites' is not the name"):
        prepare_flows(flows, features={"exclude": ["src_bites"]})


def test_column_with_missing_values_is_omitted_and_reported():
    flows = FlowBatch.concatenate_batches([make_flows_with_ttl_column(), make_mixed_flows(10)])
    data = prepare_flows(flows, origin=NO_TIMESTAMPS)
    assert not data.spec.required_fields
    assert "no value for them: stats.ttl" in " ".join(data.notes)
    assert "stats.ttl" not in " ".join(prepare_flows(flows).notes)


def test_rolling_count_correlated_with_time_is_excluded():
    feature_names = prepare_flows(make_mixed_flows()).spec.scaling.names
    assert "src_flows_seconds" in feature_names
    assert "src_flows_minutes" not in feature_names
    assert "src_flows_minutes" in prepare_flows(make_mixed_flows(), features={"drift": 1}).spec.scaling.names


def test_table_without_timestamps_uses_isolated_flows_and_extra_columns():
    spec = prepare_flows(make_flows_with_ttl_column(), origin=NO_TIMESTAMPS).spec
    assert spec.isolated_flows
    assert spec.required_fields == ("stats.ttl",)
    assert not set(spec.scaling.names) & set(context.CONTEXT_FEATURE_NAMES)


def test_leaking_column_and_address_are_reported():
    flows = make_mixed_flows()
    flows = flows.with_column("label", np.random.default_rng(0).permutation(flows.extra["label"]))
    assert prepare_flows(flows).notes == []
    is_attack = flows.extra["label"] != "benign"
    leaking_flows = flows.with_column("stats.ttl", 31.0 + is_attack)
    (note,) = prepare_flows(leaking_flows, features={"include": ["stats.*"]}).notes
    assert "stats.ttl (F1 1.00)" in note
    flows.rows["src_ip"][is_attack, 15] = 99
    assert "The source address alone" in prepare_flows(flows).notes[0]


@pytest.mark.parametrize("method", ["random", "smote"])
def test_oversampling_balances_training_partition_only(method):
    original = prepare_flows(make_mixed_flows())
    balanced = prepare_flows(make_mixed_flows(), optimiser={"oversample": method})
    labels = collect_labels(balanced.train)
    assert np.bincount(labels).tolist() == [original.spec.training_flow_counts[0]] * 3
    assert collect_labels(balanced.validation).tolist() == collect_labels(original.validation).tolist()
    column = original.spec.scaling.names.index("src_bytes")
    src_bytes = np.concatenate([inputs["x"][ids != UNLABELLED, column] for inputs, ids in balanced.train])
    scan, dos = map(balanced.class_names.index, ("scan", "dos"))
    assert src_bytes[labels == scan].max() < src_bytes[labels == dos].min()


def test_groups_merge_matching_labels_and_unlabel_other_attacks():
    flows = make_mixed_flows(classes=("benign", "dos-a", "dos-b", "ddos"))
    data = prepare_flows(flows, labels="original", groups={"dos": ["dos-*"]})
    assert data.class_names == ("benign", "dos")
    assert 100 < (data.labels == UNLABELLED).sum() < 200


def test_source_address_leakage_in_unsw_nb15_is_reported(data_directory):
    source = InputSource(data_directory / "unsw_nb15/raw_contiguous_10k.csv.gz")
    chunks, origin = read_sources([source], packet_bytes=False)
    notes = prepare_flows(FlowBatch.concatenate_batches(list(chunks)), origin=origin).notes
    assert any("source address" in note for note in notes)
