"""Test a bundle in a child process, where a crash, a hang or high memory use cannot stop detection."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from edgeward.base.errors import EdgewardError, sanitize_text
from edgeward.gateway.updates.warmup import warm_up_kernels
from edgeward.inference.backend_registry import open_backend
from edgeward.inference.backends.tensorrt.job import BUILD_TIMEOUT_SECONDS
from edgeward.inference.bundle import Bundle

# A small board compiles for minutes, and may then build a TensorRT engine.
SELF_TEST_TIMEOUT_SECONDS = 1800 + BUILD_TIMEOUT_SECONDS


class BundleSelfTest:
    """A running self-test. It also compiles the bundle's kernels, so that the gateway only loads them."""

    def __init__(self, bundle_path: Path, backend: str) -> None:
        self._output_file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the process, in `close`
        command = [sys.executable, "-m", __name__, str(bundle_path), backend]
        self.process = subprocess.Popen(command, stdout=self._output_file, stderr=subprocess.STDOUT)

    def read_error(self) -> str:
        """Return why the test failed, or an empty string if it passed. `process` must have exited."""
        self._output_file.seek(0)
        last_line = self._output_file.read().decode(errors="replace").strip().rpartition("\n")[2]
        exit_code = self.process.returncode
        if exit_code < 0:
            return f"it crashed with signal {-exit_code}"
        # On a full disk, the process cannot write its message.
        return sanitize_text(last_line or f"it exited with {exit_code}") if exit_code else ""

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._output_file.close()


def _run_self_test(bundle_path: str, backend: str) -> None:
    os.nice(10)
    try:
        bundle = Bundle.read_file(bundle_path)
        warm_up_kernels(bundle)
        open_backend(bundle, "cpu" if backend == "auto" else backend)  # `auto` does not wait for an engine
    except EdgewardError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _run_self_test(sys.argv[1], sys.argv[2])
