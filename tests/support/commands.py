"""Runs the command line in tests, and locates the external tools that tests require."""

import importlib.util
import json
import os
import shutil
import sys
import time

import pytest
from click.testing import CliRunner

from edgeward.cli import main

EDGEWARD_COMMAND = [sys.executable, "-m", "edgeward"]


def require_condition(condition, reason):
    """Skip the test with `reason` if `condition` is false. In CI, fail it instead."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_tool(name):
    """Return the path of the executable `name`, which the test requires."""
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    require_condition(path, f"{name} is not installed")
    return path


def invoke_cli(*arguments, expected_exit_code=0):
    """Run `edgeward` with `arguments` in this process, assert its exit code, and return click's result."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result


def invoke_cli_json(*arguments):
    """Run a command with --json, and return its output lines as parsed objects."""
    return [json.loads(line) for line in invoke_cli(*arguments, "--json").stdout.splitlines()]


def invoke_cli_error(*arguments):
    """Run a command that must reject its input with exit code 2, and return its one-line error."""
    result = invoke_cli(*arguments, expected_exit_code=2)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def require_module(name):
    """Require that the module `name` is installed. Only its parent packages are imported."""
    require_condition(
        importlib.util.find_spec(name.partition(".")[0]) and importlib.util.find_spec(name), f"no {name}"
    )
