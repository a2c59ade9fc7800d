"""slm compare."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from slm_cli.train import run as run_module
from tests.runs import At, column, run, write_corpus, write_project

STORED = Path(__file__).parent.parent / "stored/files/version-1"
SHORT = ("train.steps=4", "train.eval_every=2", "train.eval_tokens=1M")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(run_module, "closing_sample", lambda *_: "")
        write_project(folder)
        write_corpus(folder / "other.txt", words=900)
        run(*SHORT, "train.lr=0.001", out="runs/slow")
        run(*SHORT, "train.lr=0.05", out="runs/_$fast$")
        run(*SHORT, "train.lr=0.05", "tokenizer.vocab_size=300", out="runs/pieces")
        run(*SHORT, "data.source=other.txt", "data.val_fraction=0", out="runs/other")
        sample = ("data.sample_share=0.5", "data.sample_tokens=9000", "data.val_fraction=0.2")
        run(*SHORT, "train.lr=0.001", *sample, out="sampled")
        with pytest.raises(ZeroDivisionError):
            run(*SHORT, out="runs/unsaved", callback=At(1, lambda: 1 / 0))
    shutil.copytree(STORED / "runs/book", folder / "runs/old")
    (folder / "runs/notes.txt").write_text("Not a run.")
    return folder


@pytest.fixture(autouse=True)
def _in_project(here, project, monkeypatch):
    monkeypatch.chdir(project)


def test_only_the_settings_that_differ_are_shown(slm):
    shown = slm("compare", "runs/slow", "runs/_$fast$")
    header, slow, fast = (line.split() for line in shown.out.splitlines())
    assert header == ["run", "loss", "bits/byte", "tokens", "time", "train.lr"] and not shown.err
    assert (slow[1], slow[-1]) == (f"{min(column(Path('runs/slow'), 'val_loss')):.4f}", "0.001")
    assert fast[-2:] == ["0.05", "best"]


def test_vocabularies_compare_by_the_bits_per_byte_that_eval_gives(slm):
    shown = slm("compare", "runs/pieces", "runs/_$fast$", "--json")
    assert "compare bits per byte" in shown.err
    pieces, _ = found = json.loads(shown.out)
    assert pieces["settings"] == {"tokenizer.kind": "sentencepiece", "tokenizer.vocab_size": 300}
    for each in found:
        scored = json.loads(slm("eval", "--ckpt", each["run"], "--backend=torch", "--json").out)
        assert each["bits_per_byte"] == pytest.approx(scored["bits_per_byte"], rel=1e-3)
    # The larger vocabulary has the higher loss for each token, and is the better model.
    assert pieces is max(found, key=lambda each: each["best_val_loss"])
    assert pieces is min(found, key=lambda each: each["bits_per_byte"])
    assert slm("compare", "runs/pieces", "runs/_$fast$").out.splitlines()[1].endswith("best")


def test_another_sample_of_the_same_data_compares_with_a_caution(slm):
    shown = slm("compare", "runs/slow", "sampled", "--json")
    assert [each["data"] for each in json.loads(shown.out)] == ["A", "A"] and "different samples" in shown.err
    assert "best" not in slm("compare", "runs/slow", "sampled").out  # the gap is small


def test_a_glob_with_every_kind_of_run(slm):
    shown = slm("compare", *sorted(Path("runs").iterdir()), "runs/slow", "--json")
    assert all(
        words in shown.err for words in ("notes.txt", "same letter", "Nothing was held out in runs/other")
    )
    found = {Path(each["run"]).name: each for each in json.loads(shown.out)}
    texts = {"_$fast$": "A", "old": None, "other": "B", "pieces": "A", "slow": "A", "unsaved": None}
    assert {name: each["data"] for name, each in found.items()} == texts
    assert [(found[name]["step"], found[name]["steps"]) for name in ("old", "unsaved")] == [(3, 11), (0, 4)]
    assert "unfinished, at step 3 of 11" in slm("compare", "runs").out
    assert "No run folder" in slm("compare", "corpus.txt", status=1).err
    assert "runs/slwo: no such folder" in slm("compare", "runs/slow", "runs/slwo", status=1).err


def test_the_figure_has_a_panel_for_each_text(slm, here):
    pytest.importorskip("matplotlib")
    slm("compare", "runs", "--plot", here / "losses.svg", "--x-axis=time")
    texts = set(ElementTree.parse(here / "losses.svg").getroot().itertext())
    labels = {
        "Held-out loss (bits per byte)",
        "Training-set loss (nats per token)",
        "Training time (seconds)",
    }
    assert labels | {"corpus.txt", "other.txt", "_$fast$", "pieces"} <= texts
    assert ".png or .svg" in slm("compare", "runs", "--plot", here / "losses.txt", status=2).err


def test_it_needs_no_torch_and_matplotlib_only_to_plot(here):
    script = "import sys; sys.modules.update(torch=None, matplotlib=None); from slm_cli.cli.app import main\n"
    script += "for words in ('compare runs', 'inspect-ckpt runs/old', 'compare runs --plot a.png'):\n"
    script += "    try: main(words.split())\n    except SystemExit as stop: print('status', stop.code)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert [line[-1] for line in done.stdout.splitlines() if line.startswith("status")] == ["0", "0", "1"]
    assert "pip install matplotlib" in done.stderr
