"""What slm 0.1.0 stored still opens, and its stopped runs end as they would have."""

import json
import shutil
from pathlib import Path

import pytest

import slm_cli
from tests.runs import rows

FILES = Path(__file__).parent / "files/version-1"
RUNS = sorted(path.stem for path in FILES.glob("*.toml"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "recipe"),
    [(name, f"{name}.toml") for name in RUNS]
    + [(name, f"runs/{name}") for name in ("book", "words", "tuned-on-chat", "val-source")],
)
def test_a_stopped_run_ends_as_it_would_have(here, slm, name, recipe):
    assert "Resuming from step 3" in slm("train", recipe, "--device=cpu").err
    (other_way,) = {f"{name}.toml", f"runs/{name}"} - {recipe}
    assert "already finished" in slm("train", other_way, "--device=cpu").err
    expected = [json.loads(line) for line in (here / f"endings/{name}.jsonl").read_text().splitlines()]
    found = rows(here / "runs" / name)
    assert len(found) == len(expected)
    for row, unbroken in zip(found, expected, strict=True):
        del unbroken["seconds"]
        unbroken.pop("tokens_per_s", None)
        assert row == pytest.approx(unbroken, rel=2e-5)  # another CPU rounds differently


def test_a_folder_alone_needs_to_be_told_only_its_data(here, slm):
    (here / "folder.toml").unlink()
    assert "--data SRC" in slm("train", "runs/folder", status=1).err
    assert "Resuming from step 3" in slm("train", "runs/folder", "--data=data/folder", "--device=cpu").err
    assert "already finished" in slm("train", "runs/folder", "--device=cpu").err


@pytest.mark.parametrize("name", ["base.safetensors", "base.pt"])
def test_a_checkpoint_generates_as_it_did(here, name):
    expected = json.loads((here / "endings/base.json").read_text())
    options = {"temperature": 0, "max_new_tokens": 8, "logprobs": True, "ignore_eos": True}
    (completion,) = slm_cli.load(name).generate(expected["prompt"], **options)
    assert (completion.prompt_ids, completion.token_ids) == (expected["prompt_ids"], expected["token_ids"])
    assert completion.logprobs == pytest.approx(expected["logprobs"], abs=1e-4)


@pytest.mark.parametrize("name", ["prepared-text", "prepared-chat"])
def test_prepared_data_opens_whole_and_starts_a_new_run(here, slm, name):
    manifest = json.loads((here / name / "slm-data.json").read_text())
    report = json.loads(slm("prepare", name, "--json").out)
    assert (report["tokens"], report["digest"]) == (manifest["sizes"]["tokens.bin"] // 2, manifest["digest"])
    slm("train", f"on-{name}.toml", "--device=cpu", "--out=new")
    assert rows(here / "new")[-1]["step"] == 12
