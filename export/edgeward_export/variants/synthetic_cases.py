"""Generates the kinds of input that exporters, runtimes and int8 calibration are known to mishandle."""

from collections.abc import Iterator

import numpy as np

from edgeward.features.graphs.layout import InputLayout, NamedArrays, OffsetInput
from edgeward.inference.synthetic_inputs import generate_random_inputs


def generate_hard_cases(layout: InputLayout) -> Iterator[tuple[str, NamedArrays]]:
    """Yield the name and the random inputs of each unusual graph shape."""
    all_axes = [input_spec.axis for input_spec in layout.values()]
    edge_axes = [
        input_spec.target_axis for input_spec in layout.values() if isinstance(input_spec, OffsetInput)
    ]

    def generate_case(sizes: dict[str, int], edge_count: int, **options: int) -> NamedArrays:
        return generate_random_inputs(layout, sizes | dict.fromkeys(edge_axes, edge_count), **options)

    yield "no-edges", generate_case({"past": 0}, 0)
    yield "one-flow", generate_case(dict.fromkeys(all_axes, 1) | {"past": 0}, 1)
    yield "isolated-nodes", generate_case(dict.fromkeys(all_axes, 40), 6)
    yield "repeated-targets", generate_case(dict.fromkeys(all_axes, 3), 60)
    yield "hub", generate_case({}, 2000, connected_row_count=1)
    yield "other-sizes", generate_case({"flows": 131}, 517)


def generate_extreme_inputs(
    inputs: NamedArrays, feature_range: tuple[float, float], seed: int
) -> NamedArrays:
    """Return real `inputs` made extreme, as in a flood.

    A tenth of the features and packet bytes are set to an end of their range, and device counts are squared.
    """
    rng, extreme = np.random.default_rng(seed), dict(inputs)
    for name, value_range in {"x": feature_range, "x_past": feature_range, "head": (0, 1)}.items():
        if name in inputs:
            extreme[name], mask = inputs[name].copy(), rng.random(inputs[name].shape, np.float32) < 0.1
            extreme[name][mask] = rng.choice(value_range, mask.sum())
    logarithm_names = inputs.keys() & {"history", "idle"}
    return extreme | {name: 2 * inputs[name] for name in logarithm_names}
