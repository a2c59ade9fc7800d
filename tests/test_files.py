import pytest

from slm_cli.errors import SlmError
from slm_cli.files import atomic


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "weights"
    path.write_text("old")
    with pytest.raises(SlmError, match="No space left"), atomic(path) as draft:
        draft.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("weights", "old")]


def test_a_folder_appears_only_when_whole(tmp_path):
    with atomic(tmp_path / "new" / "model") as draft:
        draft.mkdir()
        (draft / "config").write_text("whole")
        assert not (tmp_path / "new" / "model").exists()
    assert (tmp_path / "new" / "model" / "config").read_text() == "whole"
