"""Launches the kernels through the CUDA driver alone, as pycuda has no wheel and is not on every machine."""

import ctypes
import struct
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

from edgeward.inference.backends.tensorrt.kernels import BLOCK_THREADS, SIGNATURE
from edgeward.inference.backends.tensorrt.nvrtc import compile_kernels

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_END, _BUFFER_POINTER, _BUFFER_SIZE = range(3)  # CU_LAUNCH_PARAM_*
_library = ctypes.CDLL("libcuda.so.1")


def _call_driver(name, *arguments):
    if status := getattr(_library, name)(*arguments):
        text = ctypes.c_char_p()
        _library.cuGetErrorName(status, byref(text))
        raise RuntimeError(f"{name} failed: {text.value}")


def _call_for_result(result_type, name, *arguments):
    _call_driver(name, byref(result := result_type()), *arguments)
    return result


_call_driver("cuInit", 0)
_device = _call_for_result(c_int, "cuDeviceGet", 0)
_call_driver("cuCtxSetCurrent", _call_for_result(c_void_p, "cuDevicePrimaryCtxRetain", _device))
_capability = tuple(
    _call_for_result(c_int, "cuDeviceGetAttribute", attribute, _device).value
    for attribute in (_MAJOR, _MINOR)
)
_module = _call_for_result(c_void_p, "cuModuleLoadData", compile_kernels(_capability))

_argument_buffer = ctypes.create_string_buffer(
    struct.calcsize(SIGNATURE)
)  # the driver copies it at each launch
_argument_size = c_size_t(len(_argument_buffer))
_launch_options = (c_void_p * 5)(
    _BUFFER_POINTER, ctypes.addressof(_argument_buffer), _BUFFER_SIZE, ctypes.addressof(_argument_size), _END
)


@cache
def _get_function(name):
    return _call_for_result(c_void_p, "cuModuleGetFunction", _module, name.encode())


def launch_kernels(launches):
    """Launch on the default stream, with the arguments packed into one buffer as pycuda packs them."""
    for kernel_name, block_count, arguments in launches:
        struct.pack_into(SIGNATURE, _argument_buffer, 0, *arguments)
        _call_driver(
            "cuLaunchKernel",
            _get_function(kernel_name),
            block_count,
            1,
            1,
            BLOCK_THREADS,
            1,
            1,
            0,
            None,
            None,
            _launch_options,
        )


def run_on_gpu(kernel_case, launcher):
    output, workspace = kernel_case.allocate_outputs()
    with ExitStack() as allocations:

        def copy_to_device(array):
            address = _call_for_result(c_uint64, "cuMemAlloc_v2", c_size_t(max(array.nbytes, 1)))
            allocations.callback(_call_driver, "cuMemFree_v2", address)
            if array.size:
                _call_driver("cuMemcpyHtoD_v2", address, array.tobytes(), c_size_t(array.nbytes))
            return address.value

        *inputs, result, partials = map(copy_to_device, [*kernel_case.inputs, output, workspace])
        _call_driver("cuCtxSynchronize")
        launcher(kernel_case.plan_launches(inputs, result, partials))
        _call_driver("cuCtxSynchronize")
        _call_driver(
            "cuMemcpyDtoH_v2", c_void_p(output.ctypes.data), c_uint64(result), c_size_t(output.nbytes)
        )
    return output
