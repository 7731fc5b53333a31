"""Locate the public captures and logs that the benchmarks read."""

import os
import sys
from pathlib import Path


def get_data_directory() -> Path:
    """Return the directory in EDGEWARD_DATA. Exit with an error message if the variable is not set."""
    if "EDGEWARD_DATA" not in os.environ:
        sys.exit("EDGEWARD_DATA is not set. Set it to the directory of public data, which holds iot23/.")
    return Path(os.environ["EDGEWARD_DATA"])
