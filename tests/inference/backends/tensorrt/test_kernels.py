"""Compiles the CUDA kernels for each GPU, and runs the same source on the CPU under the sanitisers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgeward.base.errors import EdgewardError
from edgeward.inference.backends.tensorrt.kernels import SEGMENT_EDGES, SIGNATURE, SUM
from support import cuda_cases
from support.commands import require_module, require_tool
from support.operator_cases import create_operator_case


@pytest.fixture(scope="module")
def nvrtc():
    require_module("nvidia.cu13")
    from edgeward.inference.backends.tensorrt import nvrtc

    return nvrtc


@pytest.fixture(scope="module")
def run_sanitized(tmp_path_factory):
    """A function that runs Python code under AddressSanitizer, with `library` naming the kernels."""
    compiler = require_tool("g++")
    options = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    library = cuda_cases.compile_for_cpu(compiler, tmp_path_factory.mktemp("cuda") / "kernels.so", *options)
    runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
    paths = os.pathsep.join([str(Path(cuda_cases.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": paths}

    def run_code(code):
        program = f"from support.cuda_cases import *; library = {str(library)!r}\n{code}"
        return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)

    return run_code


@pytest.mark.parametrize("capability", [(8, 7), (9, 0), (11, 0)])
def test_kernels_compile(nvrtc, capability):
    assert nvrtc.compile_kernels(capability).startswith(b"\x7fELF")


def test_unsupported_compute_capability_is_reported(nvrtc):
    with pytest.raises(EdgewardError, match="architecture"):
        nvrtc.compile_kernels((1, 0))


def test_launches_match_kernel_signatures_and_use_no_atomics(nvrtc):
    assembly = nvrtc.compile_kernels((8, 7), "PTX").decode()
    format_codes = {"64": "P", "32": "i"}
    declared = {
        name: "".join(
            "f" if ptx_type == "f" else format_codes[bits]
            for ptx_type, bits in re.findall(r"\.param \.(\w)(\d+)", text)
        )
        for name, text in re.findall(r"\.entry (\w+)\((.*?)\)", assembly, re.DOTALL)
    }
    assert list(declared.values()) == [SIGNATURE] * 16
    launches = [
        launch
        for case in cuda_cases.generate_kernel_cases()
        for launch in case.plan_launches([16] * len(case.inputs), 16, 16)
    ]
    assert {launch.kernel_name for launch in launches} <= set(declared)
    assert {len(launch.arguments) for launch in launches} == {len(SIGNATURE)}
    assert not re.search(r"\b(atom|red)\.", assembly)


def test_operator_cases_pass_under_sanitizers(run_sanitized):
    result = run_sanitized("""
for kernel_case in generate_kernel_cases():
    kernel_case.assert_output_matches(run_on_cpu(library, kernel_case))
    print("ok")
""")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("ok") == 72


def test_arbitrary_indices_stay_in_bounds(run_sanitized):
    result = run_sanitized("""
rng = np.random.default_rng(0)
for kernel_case in generate_kernel_cases():
    for spread in 900, 2**31:
        inputs = [
            rng.integers(-spread, spread, array.shape, np.int32) if array.dtype == np.int32 else array
            for array in kernel_case.inputs
        ]
        run_on_cpu(library, kernel_case._replace(inputs=inputs))
""")
    assert result.returncode == 0, result.stderr


def test_sanitizer_detects_undersized_workspace(run_sanitized):
    result = run_sanitized("""
case = create_operator_case([2 * SEGMENT_EDGES], 5)
kernel_case = KernelCase("", ATTENTION, list(case), case.compute_expected_attention(True))
run_on_cpu(library, kernel_case, missing_workspace_floats=1)
""")
    assert "heap-buffer-overflow" in result.stderr


def test_row_sum_is_independent_of_edge_offset(tmp_path):
    library = cuda_cases.compile_for_cpu(require_tool("g++"), tmp_path / "kernels.so")
    case = create_operator_case([77, 5 * SEGMENT_EDGES], 50)
    both_rows = cuda_cases.KernelCase("", SUM, [case.x, *case[3:]], case.compute_expected_sum())
    last_row = both_rows._replace(
        inputs=[case.x, case.rowptr[1:] - 77, case.cols[77:], case.weight[77:]],
        expected=both_rows.expected[1:],
    )
    np.testing.assert_array_equal(
        *(cuda_cases.run_on_cpu(library, variant)[-1] for variant in (both_rows, last_row))
    )
