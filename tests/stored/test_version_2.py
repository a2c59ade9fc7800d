"""A stopped version-2 run ends as it would have: with Muon, its own context, and no rehearsal."""

import shutil
from pathlib import Path

import pytest

from tests.runs import rows

FILES = Path(__file__).parent / "files"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "version-2")


@pytest.mark.parametrize("recipe", ["tuned.toml", "runs/tuned"])
def test_a_stopped_fine_tuning_run_ends_as_it_would_have(slm, recipe):
    err = slm("train", recipe, "--device=cpu").err
    assert "Resuming from step 3" in err and "Rehearsal" not in err
    Path("endings/tuned.jsonl").rename("endings/metrics.jsonl")
    assert rows(Path("runs/tuned")) == [pytest.approx(row, rel=2e-5) for row in rows(Path("endings"))]


@pytest.mark.parametrize("setting", ["train.lora_rank=4", "train.rehearsal=0.2", "train.optimizer=adamw"])
def test_it_cannot_take_on_a_newer_setting(slm, setting):
    assert setting.partition("=")[0] in slm("train", "tuned.toml", f"--set={setting}", status=1).err
