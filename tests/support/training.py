"""Small labelled data sets and configurations for training tests."""

import msgspec
import numpy as np

from edgeward.records.conversion import encode_json_lines
from edgeward_train.config import TrainConfig
from edgeward_train.data.dataset import DatasetOrigin, FlowDataset
from edgeward_train.preprocessing.preparation import prepare_dataset
from support.flows import make_flows

START_TIMESTAMP = 1_700_000_000


def make_labelled_flows(labels, seed=0):
    """Return a flow for each of `labels`, four per second. Only `src_bytes` distinguishes the classes."""
    rng = np.random.default_rng(seed)
    byte_counts = {"benign": 200, "scan": 2000, "dos": 20_000, "c2": 200_000}
    return make_flows(
        *(
            {
                "ts": START_TIMESTAMP + index / 4,
                "src_ip": f"192.168.1.{rng.integers(2, 8)}",
                "src_port": 10_000 + index,
                "dst_pkts": int(rng.integers(0, 5)),
                "src_bytes": int(byte_counts.get(label, 60) * rng.uniform(1, 2)),
                "label": label,
            }
            for index, label in enumerate(labels)
        )
    )


def make_mixed_flows(count=600, classes=("benign", "benign", "benign", "scan", "dos"), seed=0):
    """Return `count` flows whose labels are drawn at random from `classes`."""
    return make_labelled_flows(np.random.default_rng(seed).choice(classes, count).tolist(), seed)


def make_train_config(**settings):
    """Return a configuration for three epochs without LightGBM. `settings` replace top-level keys."""
    return msgspec.convert({"baselines": False, "optimiser": {"epochs": 3}} | settings, TrainConfig)


def prepare_flows(flows, model="edge-sage", origin=None, **settings):
    """Return `flows` as a PreparedDataset for `model`."""
    config = make_train_config(**settings)
    return prepare_dataset(FlowDataset([flows], config, origin or DatasetOrigin()), model, config)


def write_flows(flows, path):
    """Write `flows` to `path` as JSON Lines, and return `path`."""
    path.write_bytes(encode_json_lines(flows))
    return path
