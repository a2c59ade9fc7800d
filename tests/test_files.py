import filelock
import pytest

from slm_cli.errors import SlmError
from slm_cli.files import atomic, clear_abandoned_drafts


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


def test_a_draft_that_is_still_being_written_is_left_alone(tmp_path):
    with atomic(tmp_path / "first") as first:
        first.write_text("one")
        with atomic(tmp_path / "second") as second:
            second.write_text("two")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"first": "one", "second": "two"}


def test_a_draft_of_a_writer_on_another_machine_goes_only_with_its_lock(tmp_path):
    (stage := tmp_path / ".slm-partial-model.999999999").mkdir()
    with filelock.FileLock(stage / ".slm-writer-lock"):
        clear_abandoned_drafts(tmp_path)
        assert stage.exists()
    clear_abandoned_drafts(tmp_path)
    assert not stage.exists()
