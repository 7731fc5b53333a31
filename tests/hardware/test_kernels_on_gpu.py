"""Runs the operators' test cases on a real GPU. This needs its driver and NVRTC, but no TensorRT."""

import numpy as np
import pytest

from support import cuda_driver
from support.cuda_cases import generate_kernel_cases

pytestmark = pytest.mark.parametrize(
    "kernel_case", list(generate_kernel_cases()), ids=lambda kernel_case: kernel_case.name
)


def test_output_is_correct_and_deterministic(kernel_case):
    actual = cuda_driver.run_on_gpu(kernel_case, cuda_driver.launch_kernels)
    kernel_case.assert_output_matches(actual)
    np.testing.assert_array_equal(cuda_driver.run_on_gpu(kernel_case, cuda_driver.launch_kernels), actual)


def test_pycuda_launches_on_own_and_foreign_streams(kernel_case):
    pytest.importorskip("pycuda")
    from edgeward.inference.backends.tensorrt import gpu

    kernel_case.assert_output_matches(
        cuda_driver.run_on_gpu(kernel_case, lambda launches: gpu.launch_kernels(launches, gpu.STREAM.handle))
    )
    kernel_case.assert_output_matches(
        cuda_driver.run_on_gpu(kernel_case, lambda launches: gpu.launch_kernels(launches, 0))
    )
