"""A run folder's recipe.toml: resuming from it, editing it, and repeating the run with it."""

import json
import shutil
import threading
import tomllib
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.checkpoint.native import load_native
from slm_cli.errors import SlmError
from slm_cli.train import previews, rehearsal, resolved
from slm_cli.train import run as run_module
from slm_cli.train.history import read_run
from slm_cli.train.recipe_file import open_recipe
from slm_cli.train.run import train
from tests.data.hub_server import jsonl, serving
from tests.runs import At, assert_identical, column, command, contents, rows, write_corpus
from tests.train.tuning import CHATS, write_rows, write_tuning_project

SHORT = ("train.steps=4", "train.eval_every=2", "train.eval_tokens=64")
TUNED = ("train.init_from=base.safetensors", *SHORT)


@pytest.fixture(autouse=True)
def _quick_reports(monkeypatch):
    monkeypatch.setattr(run_module, "closing_sample", lambda *_: "")
    monkeypatch.setattr(previews, "_ANSWER_TOKENS", 2)
    monkeypatch.setattr(rehearsal, "_LONG_ANSWER_TOKENS", 3)
    monkeypatch.setattr(rehearsal, "_SHORT_ANSWER_TOKENS", 2)


def go(name, *settings, out=None, stop_at=None):
    typed = [setting.split("=", 1) for setting in (*settings, *([f"train.out={out}"] if out else []))]
    recipe, stop = open_recipe(name, [(*key.split("."), value) for key, value in typed]), threading.Event()
    return train(recipe, "cpu", [At(stop_at - 1, stop.set)] if stop_at else [], stop)


def written(folder):
    return tomllib.loads(Path(folder, "recipe.toml").read_text("utf-8"))


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def weights(folder):
    return contents(Path(folder, "latest.safetensors"))[0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("small.toml", ["train.epochs=2", "model.n_embd=8", "model.n_layer=1", "train.batch_tokens=5000"]),
        ("auto", ["data.source=corpus.txt", "train.tokens=4000", "model.n_embd=16", "model.n_layer=1"]),
        (
            "small.toml",
            ["data.source=[corpus.txt, notes]", "data.weights=3,1", "data.exclude=notes/b.txt", *SHORT],
        ),
        ("small.toml", ["data.source=notes/*.txt", "data.val_source=corpus.txt", *SHORT]),
        ("small.toml", ["data.source=corpus.txt", *TUNED]),
        ("chat", ["data.source=chat.jsonl", "train.lora_rank=2", "train.rehearsal=0.3", *TUNED]),
        ("dpo", ["data.source=dpo.jsonl", *TUNED]),
    ],
)
def test_the_folder_resumes_and_repeats_its_run_from_anywhere(here, monkeypatch, name, settings):
    write_tuning_project()
    (here / "notes").mkdir()
    write_corpus(here / "notes/a.txt", words=700)
    (here / "notes/b.txt").write_text("Something else. " * 99)
    go(name, *settings, out="whole")
    go(name, *settings, out="run", stop_at=2)
    tables = written("run")
    assert "auto" not in [value for section in ("model", "train") for value in tables[section].values()]
    assert tables["train"]["lr"] == load_native(here / "run/latest.safetensors").info["tuning"]["lr"]

    (here / "far/away").mkdir(parents=True)
    monkeypatch.chdir(here / "far/away")
    shutil.move(here / "run", "moved")
    assert not go("moved").stopped
    assert_identical(Path("moved"), here / "whole")

    shutil.copy("moved/recipe.toml", "again.toml")
    go("again.toml")
    assert weights("runs/again") == weights(here / "whole")

    monkeypatch.chdir(here)
    assert not go(name, *settings, out="far/away/moved").trained  # the first command still knows its run


def test_a_stream_is_read_as_far_as_before_and_an_extension_validates_on_the_same_windows(here, monkeypatch):
    stories = jsonl({"text": f"Story {number}. " * 40} for number in range(1000))
    settings = ("data.source=[hf:me/stories, corpus.txt]", "train.tokens=500", "data.val_fraction=0")
    scored = []
    with serving({"me/stories": {"train.jsonl": stories}}, here):
        go("small.toml", *settings, out="whole")
        go("small.toml", *settings, out="run", stop_at=2)
        go("run")
        assert_identical(here / "run", here / "whole")
        assert written("run")["run"]["dataset_commits"][0].startswith("hf:me/stories ")

        def record(_, batches):
            scored.append([batch.inputs.tolist() for batch in batches])
            return {"loss": 1.0}

        monkeypatch.setattr(run_module.TrainStep, "evaluate", record)
        go("run", "train.steps=5")
        go("run", "train.steps=900", "train.eval_every=7", stop_at=7)
    assert len(scored) == 4 and scored[:2] == scored[2:]


def test_a_repeated_run_keeps_long_conversations_whole(here):
    write_tuning_project(block_size=512)
    write_rows("chat.jsonl", [*CHATS, {"prompt": "Go on.", "completion": "On and on. " * 30}])
    go("chat", "data.source=chat.jsonl", "train.rehearsal=0", *TUNED, out="run")
    go("run", out="again")
    assert written("run")["train"]["context"] == 256
    assert load_native(here / "again/latest.safetensors").info["data_decisions"]["max_length"] == 512


def test_a_project_moves_with_its_data_tokenizer_and_starting_model(here, slm, monkeypatch):
    project = here / "project"
    (project / "text").mkdir(parents=True)
    monkeypatch.chdir(project)
    write_corpus(Path("text/a.txt"))
    Path("text/b.txt").write_text("Left out.")
    slm("train-tokenizer", "text", "--vocab-size=290", "--out=pieces.model")
    data = ("data.source=text", "data.exclude=text/b.txt", *SHORT)
    go(here / "small.toml", *data, "tokenizer.path=pieces.model", out="runs/a", stop_at=2)
    go(here / "small.toml", *data, f"train.init_from={project}/runs/a", out="runs/b", stop_at=2)
    monkeypatch.chdir(here)
    project.rename("renamed")
    Path("renamed/pieces.model").unlink()
    assert [go(f"renamed/runs/{name}").step for name in "ab"] == [4, 4]
    assert written("renamed/runs/b")["train"]["init_from"] == str(here / "renamed/runs/a")
    assert "train.init_from" in slm("train", "renamed/runs/b", "--init-from=renamed/runs/b", status=1).err

    Path("renamed/text").rename("gone")
    assert "no longer there" in slm("train", "renamed/runs/a", status=1).err


def test_edits_apply_or_are_refused_and_comments_stay(here, slm):
    go("small.toml", "train.precision=auto", *SHORT, out="run")
    path = here / "run/recipe.toml"
    edit(path, "steps = 4", "# The loss was still falling.\nsteps = 6")
    edit(path, written("run")["train"]["precision"], "fp16")
    slm("train", path, "--set=train.log_every=1", "--device=cpu")
    assert load_native(here / "run/latest.safetensors").info["precision"] == "fp16"
    assert [row["step"] for row in rows(here / "run") if "loss" in row] == [3, 4, 5, 6]
    assert "# The loss was still falling." in path.read_text() and written("run")["train"]["log_every"] == 1

    before = path.read_text()
    for old, new, message in (
        ("seed = 0", "seed = 1", "train.seed: 0 before, 1 now"),
        ("ffn_dim = 108", "ffn_dim = 64", "model.ffn_dim: 108 before, 64 now"),
        ("version = 1", "version = 1\nlr = 0.1", "lr has no effect under [run]"),
        ("version = 1", "version = 2", "a newer slm"),
        ("seed = 0", "seed = ", "recipe.toml: not valid TOML"),
    ):
        edit(path, old, new)
        assert message in slm("train", "run", status=1).err
        path.write_text(before)
    assert "another model.preset" in slm("train", "run", "--out=b", "--set=model.preset=gpt2", status=1).err


def test_what_was_chosen_for_the_occasion_is_chosen_again():
    go("tiny", "data.source=corpus.txt", "train.steps=1", "train.micro_batch=4", out="run")
    wider = open_recipe("run", [("model", "n_embd", 192), ("train", "out", "wider")])
    assert (wider.train.precision, wider.train.eval_every, wider.train.micro_batch) == ("auto", None, 4)
    assert (wider.model_config().head_dim, wider.train.lr) == (64, written("run")["train"]["lr"])
    assert open_recipe("run", [("train", "lr", "auto")]).train.lr is None


def test_a_users_own_recipe_toml_is_never_replaced(here, slm):
    (here / "run").mkdir()
    own = shutil.copy("small.toml", "run/recipe.toml")
    go(own, *SHORT, out="run", stop_at=2)
    assert go("run").step == 4
    assert Path(own).read_text() == Path("small.toml").read_text()


def test_a_run_without_its_recipe_resumes_from_its_save(here):
    settings = ("tokenizer.vocab_size=290", "data.val_fraction=0.2", *SHORT)
    go("small.toml", *settings, out="whole")
    go("small.toml", *settings, out="run", stop_at=2)
    for name in ("run/recipe.toml", "small.toml"):
        Path(name).unlink()
    go("run", "train.precision=fp32")
    assert weights("run") == weights("whole")
    assert written("run")["data"] == written("whole")["data"]


def test_a_shipped_name_stays_the_recipe_and_other_folders_are_refused(here, slm):
    go("small.toml", "train.steps=1", out="tiny")
    assert "give ./tiny" in slm("train", "tiny", status=1).err
    assert "already finished" in slm("train", "./tiny").err
    assert "holds no run" in slm("train", here, status=1).err


@pytest.mark.parametrize(("settings", "has_best"), [([], False), (["data.val_fraction=0"], True)])
def test_an_extension_keeps_the_finished_weights_until_it_beats_them(here, monkeypatch, settings, has_best):
    go("small.toml", *SHORT, *settings, out="run")
    finished = contents(here / "run/best.safetensors")[0]
    if not has_best:
        (here / "run/best.safetensors").unlink()
    with monkeypatch.context() as worse:
        worse.setattr(run_module.TrainStep, "evaluate", lambda *_: {"loss": 9.0})
        with pytest.raises(ZeroDivisionError):  # killed after both of its saves were replaced
            recipe = open_recipe("run", [("train", "steps", 14), ("train", "save_every", 2)])
            train(recipe, "cpu", [At(9, lambda: 1 / 0)])
    assert contents(here / "run/best.safetensors")[0] == finished
    assert go("run").step == 14
    assert load_native(here / "run/best.safetensors").info["val_loss"] == min(
        column(here / "run", "val_loss")
    )


def test_an_extension_that_has_not_saved_can_be_called_off():
    go("small.toml", *SHORT, out="run")
    with pytest.raises(ZeroDivisionError):
        recipe = open_recipe(
            "run", [("train", "steps", 9), ("train", "save_every", 9), ("train", "log_every", 1)]
        )
        train(recipe, "cpu", [At(5, lambda: 1 / 0)])
    assert (read_run("run").step, read_run("run").steps) == (5, 9)
    assert not go("run", "train.steps=4").trained
    assert not go("run").trained and read_run("run").is_finished


def test_inspect_says_how_a_model_was_trained(here, slm):
    slm(*command("train.lr=0.004", *SHORT))
    slm("convert", "run", "shared.pt")
    in_folder, shared = (json.loads(slm("inspect-ckpt", ckpt, "--json").out) for ckpt in ("run", "shared.pt"))
    training = in_folder["training"]
    assert (training["recipe"], training["tokens"], training["precision"]) == ("small", 512, "fp32")
    assert training["settings"].pop("data.source") == ["corpus.txt"]
    assert shared["training"]["settings"].items() <= training["settings"].items()
    assert shared["training"]["settings"]["train.lr"] == 0.004 and "corpus" not in json.dumps(shared)
    assert all(word in slm("inspect-ckpt", "run").out for word in ("corpus.txt", "lr=0.004", "512 tokens"))


TEXT = st.text("\x00\x1b\x7f\n\"'\\# é猫😀")


@given(TEXT, st.lists(TEXT, max_size=30), st.floats(allow_nan=False, allow_infinity=False))
def test_any_value_is_read_back(text, words, number):
    tables, document = {"log": {"prompt": text, "words": words, "number": number}}, tomlkit.document()
    resolved._update(document, tables)
    assert tomllib.loads(tomlkit.dumps(document)) == tables


@pytest.mark.parametrize("name", ["metrics.jsonl", ".slm-run", "base"])
def test_a_folder_from_someone_else_cannot_write_through_a_link(here, name):
    go("small.toml", *SHORT, out="run", stop_at=2)
    Path("thesis.tex").write_text("mine")
    Path("run", name).unlink(missing_ok=True)
    Path("run", name).symlink_to(here / "thesis.tex")
    with pytest.raises(SlmError, match="is a link"):
        go("run")
    assert Path("thesis.tex").read_text() == "mine"


def test_a_folder_resumes_in_place_whatever_its_recipe_says_and_other_data_is_read_whole(here, caplog):
    go("small.toml", *SHORT, "data.sample_share=0.5", "data.sample_tokens=5000", out="run", stop_at=2)
    edit("run/recipe.toml", "[train]", '[train]\nout = "elsewhere"')
    assert open_recipe("run").out == Path("run") and "not in the train.out" in caplog.text
    data, out = ("data", "source", "corpus.txt"), ("train", "out", "new")
    shares = [open_recipe("run", typed).data.sample_share for typed in ([data], [out], [data, out])]
    assert shares == [0.5, 0.5, None]


def test_resuming_a_folder_needs_only_its_saved_tokenizer(here, monkeypatch):
    edit("small.toml", 'kind = "bytes"', "vocab_size = 300")
    go("small.toml", *SHORT, out="run", stop_at=2)
    monkeypatch.delattr("slm_cli.train.initial.train_tokenizer")
    assert not go("run").stopped


def test_saves_name_neither_the_user_nor_the_data(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    write_tuning_project()
    tuned = (f"train.init_from={here}/base.safetensors", "train.lora_rank=2", *SHORT)
    with serving({"me/secret": {"train.jsonl": jsonl([{"text": "A story. " * 99}] * 20)}}, here):
        go("small.toml", "data.source=[hf:me/secret, corpus.txt]", *tuned, out="run", stop_at=2)
        assert not go("run").stopped
    header = json.dumps(load_native(here / "run/best.safetensors").info)
    assert "~/base.safetensors" in header
    assert not any(word in header for word in (here.name, "secret", "corpus"))
