"""Partitions a traced model into the stages of the CPU backend."""

from collections import defaultdict
from collections.abc import Iterator

import onnx
from onnx import numpy_helper
from onnx.utils import Extractor

from edgeward.features.graphs.layout import NamedArrays
from edgeward.inference.backends.cpu.backend import CONSTANTS_FILE
from edgeward.inference.backends.cpu.operators import OPERATORS
from edgeward.inference.backends.cpu.row_stage import ROW_STAGE
from edgeward.inference.bundle import OUTPUT_NAME, Stage, pack_arrays
from edgeward_export.cpu.lowering import UnsupportedNodeError, lower_model
from edgeward_export.cpu.step_builder import StepBuilder
from edgeward_train.layers.operators import ONNX_DOMAIN

NodeList = list[onnx.NodeProto]
StagesAndFiles = tuple[tuple[Stage, ...], dict[str, bytes]]
_BARRIER_OPERATIONS = {"Stack", *OPERATORS}  # these read whole arrays, so each is a stage by itself


def build_stages(traced: onnx.ModelProto, directory: str) -> StagesAndFiles:
    """Return the stages of `traced` in running order, and the files that they need under `directory`.

    If a node cannot be lowered to a fused step, all the dense stages are ONNX files.
    """
    try:
        lowered = lower_model(traced)
    except UnsupportedNodeError:
        return _build_onnx_stages(traced, directory)
    return tuple(_fuse_steps(lowered)), {directory + CONSTANTS_FILE: pack_arrays(lowered.constants)}


def _fuse_steps(lowered: StepBuilder) -> Iterator[Stage]:
    """Schedule each step as late as possible, and fuse the steps that have the same level and axis."""
    producers = {step.outputs[0]: step for step in lowered.steps}
    levels: defaultdict[str, int] = defaultdict(int)  # the stage boundaries between a value and the output
    groups: defaultdict[tuple[int, str], list[Stage]] = defaultdict(list)
    for step in reversed(lowered.steps):
        result = step.outputs[0]
        for index, name in enumerate(step.inputs):
            if name in producers:
                has_barrier = bool({step.operation, producers[name].operation} & _BARRIER_OPERATIONS)
                is_gather_table = (step.operation, index) == ("Gather", 1)
                levels[name] = max(levels[name], levels[result] + (has_barrier or is_gather_table))
        group_name = result if step.operation in _BARRIER_OPERATIONS else lowered.axes[result]
        groups[-levels[result], group_name].insert(0, step)
    for (_, group_name), steps in sorted(groups.items()):
        is_barrier = steps[0].operation in _BARRIER_OPERATIONS
        yield steps[0] if is_barrier else _create_row_stage(lowered, steps, group_name)


def _create_row_stage(lowered: StepBuilder, steps: list[Stage], axis: str) -> Stage:
    """Return the stage for `steps`. Its inputs on `axis` come first, as the first gives the row count."""
    results = [step.outputs[0] for step in steps]
    read_values = dict.fromkeys(name for step in steps for name in step.inputs if name in lowered.axes)
    inputs = sorted(
        (name for name in read_values if name not in results), key=lambda name: lowered.axes[name] != axis
    )
    read_elsewhere = {
        OUTPUT_NAME,
        *(name for step in lowered.steps if step not in steps for name in step.inputs),
    }
    outputs = [name for name in results if name in read_elsewhere]
    widths = tuple(lowered.widths[name] for name in inputs + outputs)
    return Stage(ROW_STAGE, tuple(inputs), tuple(outputs), steps=tuple(steps), widths=widths)


def _build_onnx_stages(traced: onnx.ModelProto, directory: str) -> StagesAndFiles:
    """Return a stage for each fused operator, and an ONNX file for the nodes between two of them."""
    groups = _group_nodes(list(traced.graph.node))
    weights = {tensor.name: tensor for tensor in traced.graph.initializer}
    extractor = Extractor(onnx.shape_inference.infer_shapes(traced))
    stages = []
    files: dict[str, bytes] = {}
    constants: NamedArrays = {}
    for index, nodes in enumerate(groups):
        if nodes[0].domain == ONNX_DOMAIN:
            node = nodes[0]
            constants |= {
                name: numpy_helper.to_array(weights[name]) for name in node.input if name in weights
            }
            attributes = {attribute.name: attribute.f for attribute in node.attribute}
            stages.append(Stage(node.op_type, tuple(node.input), tuple(node.output), attributes))
            continue
        results = [name for node in nodes for name in node.output]
        read_later = {
            OUTPUT_NAME,
            *(name for group in groups[index + 1 :] for node in group for name in node.input),
        }
        read_names = dict.fromkeys(name for node in nodes for name in node.input)
        inputs = [name for name in read_names if name and name not in results and name not in weights]
        outputs = [name for name in results if name and name in read_later]
        file_name = f"{directory}stage-{len(files)}.onnx"
        files[file_name] = extractor.extract_model(inputs, outputs).SerializeToString()
        stages.append(Stage(file_name, tuple(inputs), tuple(outputs)))
    return tuple(stages), files | {directory + CONSTANTS_FILE: pack_arrays(constants)}


def _group_nodes(nodes: NodeList) -> list[NodeList]:
    """Put each fused operator in its own group, after a group of the dense nodes that it depends on.

    Other dense nodes are deferred to a later group.
    """
    groups, pending = [], []
    for node in nodes:
        if node.domain != ONNX_DOMAIN:
            pending.append(node)
            continue
        required_names, dependencies, deferred = set(node.input), [], []
        for dense_node in reversed(pending):
            if required_names.isdisjoint(filter(None, dense_node.output)):
                deferred.append(dense_node)
            else:
                required_names.update(dense_node.input)
                dependencies.append(dense_node)
        groups += [dependencies[::-1], [node]]
        pending = deferred[::-1]
    return [group for group in [*groups, pending] if group]
