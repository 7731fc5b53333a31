"""Runs a bundle's CPU stages: fused kernels, and ONNX Runtime for dense stages that no kernel implements."""

from collections.abc import Callable, Sequence

import numpy as np

from edgeward.base.errors import InputError
from edgeward.features.graphs.layout import NamedArrays, ValueInput
from edgeward.inference.backends.cpu.operators import OPERATORS
from edgeward.inference.backends.cpu.row_stage import ROW_STAGE, RowStage
from edgeward.inference.backends.cpu.stage_validator import StageValidator, get_probe_sizes
from edgeward.inference.backends.onnx import open_session
from edgeward.inference.bundle import OUTPUT_NAME, Bundle, Stage
from edgeward.inference.spec import ModelSpec
from edgeward.inference.synthetic_inputs import generate_random_inputs

CONSTANTS_FILE = "constants.npz"  # the weights that kernels read
FLOAT_DIRECTORY, REDUCED_DIRECTORY = "cpu/", "cpu-reduced/"

StageRunner = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


class CpuBackend:
    """Runs the float32 stages of `bundle`, or with `reduced` the stages of its fp16 or int8 variant.

    Raises InputError if the stages are inconsistent with one another or with the model's inputs.
    """

    name = "cpu"

    def __init__(self, bundle: Bundle, *, reduced: bool = False) -> None:
        variant = bundle.manifest.variant if reduced else None
        stages = variant.stages if variant else bundle.manifest.stages
        self.precision = variant.precision if variant else "fp32"
        constants = bundle.load_arrays((REDUCED_DIRECTORY if variant else FLOAT_DIRECTORY) + CONSTANTS_FILE)
        layout = bundle.spec.layout
        self._input_dtypes = [
            (name, np.float32 if isinstance(layout[name], ValueInput) else np.int32) for name in layout
        ]
        last_readers = {name: stage for stage in stages for name in stage.inputs}
        self._constants = {name: array for name, array in constants.items() if name in last_readers}
        with bundle.report_corruption("a stage"):
            # Each stage with its runner, and the values that can be freed after it.
            self._schedule = [
                (
                    stage,
                    _create_runner(bundle, stage, constants),
                    {name for name in stage.inputs if last_readers[name] is stage},
                )
                for stage in stages
            ]
            self._validate_stages(bundle.spec)

    def _validate_stages(self, spec: ModelSpec) -> None:
        """Run the model once on a probe input, checking each stage before it runs."""
        validator = StageValidator(spec.layout, self._constants)
        values = self._constants | generate_random_inputs(spec.layout, get_probe_sizes(spec.layout))
        for stage, runner, _ in self._schedule:
            arrays = [values[name] for name in stage.inputs]
            validator.validate_stage(stage, arrays)
            values.update(zip(stage.outputs, runner(arrays), strict=True))
        expected_shape = (len(values["x"]), len(spec.classes))
        if values[OUTPUT_NAME].shape != expected_shape:
            raise ValueError(f"the logits have shape {values[OUTPUT_NAME].shape}, expected {expected_shape}")

    def __call__(self, inputs: NamedArrays) -> np.ndarray:
        values = self._constants | {
            name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._input_dtypes
        }
        for stage, runner, dead_names in self._schedule:
            values.update(zip(stage.outputs, runner([values[name] for name in stage.inputs]), strict=True))
            for name in dead_names:
                del values[name]
        return values[OUTPUT_NAME]


def _create_runner(bundle: Bundle, stage: Stage, constants: NamedArrays) -> StageRunner:
    if stage.is_onnx_file:
        session, output_names = open_session(bundle, stage.operation), list(stage.outputs)
        return lambda arrays: session.run(output_names, dict(zip(stage.inputs, arrays, strict=True)))
    if stage.operation == ROW_STAGE:
        return RowStage(stage, constants)
    if stage.operation == "Stack":
        return lambda arrays: [np.concatenate(arrays)]
    if stage.operation not in OPERATORS:
        raise InputError(f"{bundle.origin}: needs the operator {stage.operation}. Upgrade Edgeward.")
    operator = OPERATORS[stage.operation]
    return lambda arrays: [operator(*arrays, **stage.attributes)]
