"""Compiles the CUDA kernels with NVRTC, which needs no GPU, no headers and no host compiler."""

import ctypes

from cuda.pathfinder import load_nvidia_dynamic_lib

from edgeward.base.errors import EdgewardError
from edgeward.inference.backends.tensorrt.kernels import BLOCK_THREADS, SEGMENT_EDGES, SOURCE_PATH


def compile_kernels(capability: tuple[int, int], output_format: str = "CUBIN") -> bytes:
    """Return the kernels for GPUs of compute `capability`, as machine code ("CUBIN") or assembly ("PTX")."""
    nvrtc = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()

    def read_output(name: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return buffer.raw

    options = [b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17"]
    options += [b"-DSEGMENT_EDGES=%d" % SEGMENT_EDGES, b"-DBLOCK_THREADS=%d" % BLOCK_THREADS]
    source, source_name = SOURCE_PATH.read_bytes(), SOURCE_PATH.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, source_name, 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            compiler_log = read_output("ProgramLog")[:-1].decode()
            raise EdgewardError(f"NVRTC cannot compile the kernels: {compiler_log}")
        return read_output(output_format)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
