import pytest

from tests.runs import write_project


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A working directory with small.toml and corpus.txt."""
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    return tmp_path
