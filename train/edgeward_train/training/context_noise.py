"""Context noise: a regulariser that gives some training flows another flow's context.

Rolling counts and device histories overfit the few hosts and few minutes of a recording. A model that relies
on them alone fails after a restart, or when the site's traffic rate changes.
"""

import torch
from torch import Tensor

from edgeward.features.context import CONTEXT_FEATURE_NAMES
from edgeward.features.graphs.layout import IndexInput
from edgeward.inference.spec import ModelSpec


def swap_context(inputs: dict[str, Tensor], spec: ModelSpec, probability: float) -> dict[str, Tensor]:
    """Return `inputs` in which each flow has, with `probability`, a random flow's context and devices."""
    x = inputs["x"]
    flow_count, device = len(x), x.device
    is_swapped = torch.rand(flow_count, device=device) < probability
    permutation = torch.randperm(flow_count, device=device)
    source_indices = torch.where(is_swapped, permutation, torch.arange(flow_count, device=device))
    is_context = torch.tensor([name in CONTEXT_FEATURE_NAMES for name in spec.scaling.names], device=device)
    device_inputs = {
        name: inputs[name][source_indices]
        for name, input_spec in spec.layout.items()
        if input_spec == IndexInput("flows", ("devices",))
    }
    return inputs | device_inputs | {"x": x[source_indices].where(is_context, x)}
