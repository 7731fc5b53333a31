"""Graph samples, which are the unit that training shuffles, and their concatenation into batches."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgeward.features.graphs.layout import IndexInput, InputLayout, NamedArrays, OffsetInput, get_axis_sizes

UNLABELLED = -1


class GraphSample(NamedTuple):
    """The model inputs and labels of a few whole windows."""

    inputs: NamedArrays
    labels: np.ndarray  # [flows] indices into the model's classes, or UNLABELLED


def concatenate_samples(samples: Sequence[GraphSample], layout: InputLayout) -> GraphSample:
    """Return the disjoint union of the graphs in `samples`, whose inputs follow `layout`.

    Offsets and indices are shifted, so a flow has the same logits in the union as in its own sample.
    """
    sample_sizes = [get_axis_sizes(layout, sample.inputs) for sample in samples]
    total_sizes = {axis: sum(sizes[axis] for sizes in sample_sizes) for axis in sample_sizes[0]}
    chunks: dict[str, list[np.ndarray]] = {name: [] for name in layout}
    offsets: Counter[str] = Counter()  # by axis: the rows of the preceding samples
    for sample, sizes in zip(samples, sample_sizes, strict=True):
        for name, input_spec in layout.items():
            array = sample.inputs[name]
            if isinstance(input_spec, OffsetInput):  # only the first sample keeps its leading zero
                array = array[1 if chunks[name] else 0 :] + offsets[input_spec.target_axis]
            elif isinstance(input_spec, IndexInput):  # it indexes the concatenation of its target axes
                axis_starts = np.cumsum([0, *(total_sizes[axis] for axis in input_spec.target_axes[:-1])])
                new_indices = [
                    start + offsets[axis] + np.arange(sizes[axis])
                    for start, axis in zip(axis_starts, input_spec.target_axes, strict=True)
                ]
                array = np.concatenate(new_indices).astype(np.int32)[array]
            chunks[name].append(array)
        offsets.update(sizes)
    inputs = {name: np.concatenate(arrays) for name, arrays in chunks.items()}
    return GraphSample(inputs, np.concatenate([sample.labels for sample in samples]))
