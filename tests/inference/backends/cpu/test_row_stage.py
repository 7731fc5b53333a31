"""Compares fused steps with NumPy, at sizes around the boundaries of a vector, a block and a tile."""

import os
import subprocess
import sys

import numpy as np
import pytest

from edgeward.inference.backends.cpu.row_stage import ROW_STAGE, RowStage
from edgeward.inference.backends.cpu.simd import CPU_FEATURES
from edgeward.inference.bundle import Stage

rng = np.random.default_rng(0)
each_size = pytest.mark.parametrize(
    ("row_count", "width"), [(0, 16), (1, 1), (5, 15), (13, 17), (48, 64), (49, 65), (131, 150)]
)


def draw_normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def run_steps(steps, inputs, width, **constants):
    """Run `steps`, each (operation, *inputs, output), as one stage. Return the last one's output."""
    steps = tuple(Stage(step[0], step[1:-1], step[-1:]) for step in steps)
    widths = (*(int(np.prod(array.shape[1:])) for array in inputs.values()), width)
    stage = Stage(ROW_STAGE, tuple(inputs), steps[-1].outputs, steps=steps, widths=widths)
    return RowStage(stage, constants)(list(inputs.values()))[0]


@each_size
@pytest.mark.parametrize("depth", [1, 45])
def test_product_matches_numpy(row_count, width, depth):
    x, w, b = draw_normal(row_count, depth), draw_normal(depth, width), draw_normal(width)
    np.testing.assert_allclose(
        run_steps([("Product", "x", "w", "b", "y")], {"x": x}, width, w=w, b=b), x @ w + b, atol=1e-4
    )


@each_size
def test_quantised_product_neither_saturates_nor_wraps(row_count, width):
    x, b, scale = draw_normal(row_count, 45) * 100, draw_normal(width), np.full(width, 1e-3, np.float32)
    x[:1], w = 1e6, rng.integers(-127, 128, (45, width), np.int8)
    w[:, 0] = 127
    steps = [("Quantise", "x", "gain", "q"), ("Product", "q", "w", "b", "scale", "y")]
    actual = run_steps(steps, {"x": x}, width, gain=np.ones(45), w=w, b=b, scale=scale)
    np.testing.assert_allclose(actual, np.clip(np.rint(x), -128, 127) @ w * 1e-3 + b, atol=1e-3)


@each_size
def test_chain_that_reuses_scratch_space_matches_numpy(row_count, width):
    x, k = draw_normal(row_count, width) * 30, draw_normal(width)
    steps = [
        ("Sin", "x", "a"),
        ("Tanh", "x", "b"),
        ("Sub", "a", "b", "c"),
        ("Sigmoid", "x", "d"),
        ("Mul", "c", "k", "e"),
        ("Max", "e", "d", "f"),
        ("Add", "f", "a", "g"),
        ("Join", "g", "b", "y"),
    ]
    a, b = np.sin(x), np.tanh(x)
    expected = np.hstack([np.maximum((a - b) * k, (1 + np.tanh(x / 2)) / 2) + a, b])
    np.testing.assert_allclose(run_steps(steps, {"x": x}, 2 * width, k=k), expected, atol=1e-5)


@each_size
def test_gather_matches_numpy(row_count, width):
    table, index = draw_normal(9, width), rng.integers(0, 9, row_count, np.int32)
    np.testing.assert_array_equal(
        run_steps([("Gather", "i", "t", "y")], {"i": index, "t": table}, width), table[index]
    )


def test_out_of_bounds_step_is_refused():
    with pytest.raises(ValueError, match="out of bounds"):
        run_steps(
            [("Product", "x", "w", "b", "y")],
            {"x": draw_normal(3, 4)},
            2,
            w=draw_normal(5, 2),
            b=draw_normal(2),
        )


@pytest.mark.parametrize("features", ["", "+avx2,+fma,+avxvnni"])
def test_steps_match_numpy_with_fewer_cpu_features(features):
    if not set(features.split(",")) <= {"", *CPU_FEATURES}:
        pytest.skip(f"this processor lacks {features}")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__, "-k", "product or chain"]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
