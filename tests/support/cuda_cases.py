"""Adapts the operators' test cases to the CUDA kernels, and runs those kernels on the CPU."""

import ctypes
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeward.inference.backends.tensorrt.kernels import (
    ATTENTION,
    BLOCK_THREADS,
    SEGMENT_EDGES,
    SIGNATURE,
    SOURCE_PATH,
    SUM,
    DeviceTensor,
    compute_workspace_bytes,
    plan_launches,
)
from support.operator_cases import OPERATOR_CASES, SLOPE, create_operator_case

SEGMENT_BOUNDARY_DEGREES = [
    segment_count * SEGMENT_EDGES + offset
    for segment_count, offset in [
        (1, -1),
        (1, 0),
        (0, 0),
        (1, 1),
        (2, 0),
        (0, 0),
        (0, 0),
        (3, 1),
        (0, 1),
        (1, 1),
    ]
]


class KernelCase(NamedTuple):
    name: str
    operator: str
    inputs: list
    expected: np.ndarray

    def allocate_outputs(self):
        """Return the output and the workspace, filled with NaN to expose reads of unwritten memory."""
        float_count = compute_workspace_bytes(self.operator, [array.shape for array in self.inputs]) // 4
        return np.full(self.expected.shape, np.nan, self.inputs[0].dtype), np.full(
            float_count, np.nan, np.float32
        )

    def plan_launches(self, addresses, output, workspace):
        tensors = [
            DeviceTensor(address, array.shape) for address, array in zip(addresses, self.inputs, strict=True)
        ]
        half = self.inputs[0].dtype == np.float16
        return list(plan_launches(self.operator, tensors, output, workspace, half=half, slope=SLOPE))

    def assert_output_matches(self, actual):
        relative_tolerance = 2.0**-10 if actual.dtype == np.float16 else 0  # sums are float32, rounded once
        np.testing.assert_allclose(
            actual, self.expected, rtol=relative_tolerance, atol=1e-4, err_msg=self.name
        )


def generate_kernel_cases():
    kernel_only_cases = {
        "rows at segment boundaries": create_operator_case(SEGMENT_BOUNDARY_DEGREES, 40),
        "an edge that is only padding": create_operator_case([0, 1], 2)._replace(
            rowptr=np.zeros(3, np.int32)
        ),
    }
    for name, case in (OPERATOR_CASES | kernel_only_cases).items():
        for dtype in np.float32, np.float16:
            case, label = case._replace(x=case.x.astype(dtype)), f"{name}, {dtype.__name__}"
            yield KernelCase(f"sum: {label}", SUM, [case.x, *case[3:]], case.compute_expected_sum())
            yield KernelCase(
                f"attention: {label}", ATTENTION, list(case[:5]), case.compute_expected_attention(False)
            )
            yield KernelCase(
                f"biased attention: {label}", ATTENTION, list(case), case.compute_expected_attention(True)
            )


def compile_for_cpu(compiler, library, *options):
    source = Path(__file__).with_name("cuda_on_cpu.cpp")
    flags = [
        "-std=c++17",
        "-O1",
        "-shared",
        "-fPIC",
        f"-DSEGMENT_EDGES={SEGMENT_EDGES}",
        f"-I{SOURCE_PATH.parent}",
        *options,
    ]
    subprocess.run([compiler, *flags, source, "-o", library], check=True)
    return library


def launch_on_cpu(library, launches):
    library = ctypes.CDLL(str(library))
    types = [{"P": ctypes.c_void_p, "i": ctypes.c_int, "f": ctypes.c_float}[code] for code in SIGNATURE]
    library.launch_kernel.argtypes = [ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, *types]
    for kernel_name, block_count, arguments in launches:
        library.launch_kernel(library[kernel_name], block_count, BLOCK_THREADS, *arguments)


def run_on_cpu(library, kernel_case, *, missing_workspace_floats=0):
    output, workspace = kernel_case.allocate_outputs()
    workspace = workspace[missing_workspace_floats:].copy()
    addresses = [array.ctypes.data for array in kernel_case.inputs]
    launch_on_cpu(library, kernel_case.plan_launches(addresses, output.ctypes.data, workspace.ctypes.data))
    return output
