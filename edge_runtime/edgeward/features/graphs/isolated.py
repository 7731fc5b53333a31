"""Builds inputs in which each flow is classified independently, for data whose order has no meaning."""

import numpy as np

from edgeward.config.settings import LimitSettings
from edgeward.features.extractor import FEATURE_NAMES, FeatureBatch
from edgeward.features.graphs.layout import NamedArrays
from edgeward.features.graphs.registry import GraphSettings
from edgeward.records.address_roles import HOME
from edgeward.records.flow_batch import FlowBatch

_SMALL_LIMITS = LimitSettings(devices=64)  # no device appears twice, so eviction is harmless


def build_isolated_inputs(
    graph: GraphSettings, flows: FlowBatch, roles: np.ndarray, x: np.ndarray
) -> NamedArrays:
    """Return inputs in which each flow connects two new devices, in its own window after an empty one."""
    flow_count = len(flows)
    keys = 2 * np.arange(1, 2 * flow_count + 1, dtype=np.uint64).reshape(2, flow_count) + (roles == HOME)
    times, bounds = np.arange(flow_count, dtype=np.float64), np.arange(2 * flow_count + 1) // 2
    zero_features = np.zeros((flow_count, len(FEATURE_NAMES)), np.float32)
    batch = FeatureBatch(flows, times, bounds, times.repeat(2), roles, keys, zero_features)
    return graph.create_builder(_SMALL_LIMITS).build_inputs(batch, x)
