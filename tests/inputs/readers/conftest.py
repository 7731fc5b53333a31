import json

import pytest

from support.commands import invoke_cli


@pytest.fixture
def convert_text(tmp_path):
    """Return a function that runs `convert` on a file of `text`, and returns its records and its stderr."""

    def run_convert(text, *flags, expected_exit_code=0):
        (tmp_path / "file").write_text(text)
        result = invoke_cli("convert", tmp_path / "file", *flags, expected_exit_code=expected_exit_code)
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return run_convert
