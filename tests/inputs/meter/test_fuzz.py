import os
import subprocess
import sys
from pathlib import Path


def test_corrupt_packets_and_files_cause_no_out_of_bounds_access(tmp_path):
    """Use a separate process and cache, because Numba's cache key ignores NUMBA_BOUNDSCHECK."""
    test_directory = Path(__file__).parent
    python_path = os.pathsep.join([str(test_directory.parents[1]), os.environ.get("PYTHONPATH", "")])
    variables = {"NUMBA_BOUNDSCHECK": "1", "EDGEWARD_CACHE_DIR": str(tmp_path), "PYTHONPATH": python_path}
    command = [sys.executable, test_directory / "fuzz.py", "30000"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    frame_count, _, metered_count, *_ = result.stdout.split()
    assert 0.3 < int(metered_count) / int(frame_count) < 0.9  # the input mixes valid and invalid frames
