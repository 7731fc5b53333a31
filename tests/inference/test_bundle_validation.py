"""A bundle with valid hashes but inconsistent parts is refused before a kernel can go out of bounds."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from edgeward.base.errors import InputError
from edgeward.inference.backend_registry import open_backend
from edgeward.inference.backends.cpu.backend import CONSTANTS_FILE, FLOAT_DIRECTORY, CpuBackend
from edgeward.inference.bundle import Bundle, pack_arrays
from edgeward.inference.self_test import REAL_CHECK_FILE

STARTER = Bundle.read_file()


def replace_stage(index, stage):
    stages = list(STARTER.manifest.stages)
    stages[index] = stage
    return Bundle.from_files(replace(STARTER.manifest, stages=tuple(stages)), STARTER.files, "b.zip")


def replace_array(file, name, array):
    files = STARTER.files | {file: pack_arrays(STARTER.load_arrays(file) | {name: array})}
    return Bundle.from_files(STARTER.manifest, files, "b.zip")


def rename_value(stage, old_name, new_name):
    text = msgspec.json.encode(stage).replace(f'"{old_name}"'.encode(), f'"{new_name}"'.encode())
    return msgspec.json.decode(text, type=type(stage))


def generate_invalid_stages(stage):
    for input_index in range(len(stage.inputs) if stage.widths else 0):
        widths = list(stage.widths)
        widths[input_index] += 10**6
        yield replace(stage, widths=tuple(widths))
    for name in stage.inputs:
        yield rename_value(stage, name, "no_such_value")
        if len(stage.inputs) > 1:
            yield rename_value(stage, name, "cols" if name == "rowptr" else "rowptr")
            yield rename_value(stage, name, "bias" if name == "x" else "x")
    yield rename_value(stage, stage.outputs[0], "cols")
    for index, step in enumerate(stage.steps):
        if step.operation.endswith("Product"):
            negative_hop_step = replace(step, attributes={"positions": 2, "hop": -1})
            yield replace(stage, steps=(*stage.steps[:index], negative_hop_step, *stage.steps[index + 1 :]))


@pytest.mark.parametrize("index", range(len(STARTER.manifest.stages)))
def test_inconsistent_stage_is_refused(index):
    for stage in generate_invalid_stages(STARTER.manifest.stages[index]):
        with pytest.raises(InputError, match="a stage is damaged"):
            CpuBackend(replace_stage(index, stage))


def test_short_bias_is_refused():
    step = next(
        step for stage in STARTER.manifest.stages for step in stage.steps if step.operation == "Product"
    )
    with pytest.raises(InputError, match=r"the bias of .* has shape"):
        CpuBackend(replace_array(FLOAT_DIRECTORY + CONSTANTS_FILE, step.inputs[2], np.zeros(1, np.float32)))


@pytest.mark.parametrize("backend", ["cpu", "onnx"])
def test_more_classes_than_logits_are_refused(backend):
    spec = replace(STARTER.spec, classes=("another", *STARTER.spec.classes))
    with pytest.raises(InputError):
        open_backend(
            Bundle.from_files(replace(STARTER.manifest, model=spec), STARTER.files, "b.zip"), backend
        )


@pytest.mark.parametrize("name", STARTER.spec.layout)
def test_known_input_that_violates_layout_is_refused(name):
    array = STARTER.load_arrays(REAL_CHECK_FILE)[name]
    invalid_arrays = [array + 10**9, array - 10**9] if array.dtype == np.int32 else [array[..., :-1]]
    for invalid_array in *invalid_arrays, array.astype(float):
        with pytest.raises(InputError, match=r"input .* does not match"):
            open_backend(replace_array(REAL_CHECK_FILE, name, invalid_array), "cpu")


@pytest.mark.parametrize("file", [REAL_CHECK_FILE, FLOAT_DIRECTORY + CONSTANTS_FILE])
def test_invalid_npz_file_is_named_in_error(file):
    with pytest.raises(InputError, match=f"{file} is damaged"):
        open_backend(Bundle.from_files(STARTER.manifest, STARTER.files | {file: b"text"}, "b.zip"), "cpu")
