import pytest


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    """The working directory of a new user, who has no compiled kernels and no checkout on the import path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("EDGEWARD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_COMPILE", "0")  # byte-compiling every library takes longer than the tests
    return tmp_path
