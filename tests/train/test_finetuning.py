"""Fine-tuning runs: LoRA, rehearsal, DPO, long conversations and the closing report."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import slm_cli
from slm_cli.checkpoint.native import load_native, save_native
from slm_cli.errors import SlmError
from slm_cli.recipe import load_recipe
from slm_cli.train import baseline, previews, rehearsal
from slm_cli.train.plan import Plan
from tests.checkpoint.foreign import native_file, our_logits
from tests.data.hub_server import jsonl, serving
from tests.runs import assert_identical, column, rows
from tests.train.tuning import CHATS, PAIRS, tune, write_rows, write_tuning_project

LORA, SHORT = "train.lora_rank=4", ("train.steps=4", "train.eval_every=2")
COMMAND = ("train", "chat", "--init-from=base.safetensors", "--data=chat.jsonl", "--device=cpu", "--out=run")


@pytest.fixture(autouse=True)
def _project(here, monkeypatch):
    write_tuning_project()
    monkeypatch.setattr(previews, "_ANSWER_TOKENS", 4)
    monkeypatch.setattr(rehearsal, "_LONG_ANSWER_TOKENS", 6)
    monkeypatch.setattr(rehearsal, "_SHORT_ANSWER_TOKENS", 3)


@pytest.fixture
def batches(monkeypatch):
    """The text of each step's batch, by step."""
    texts, batch = {}, Plan.batch

    def record(plan, step):
        result = batch(plan, step)
        texts[step] = plan.data.tokenizer.decode(result.inputs.ravel().tolist())
        return result

    monkeypatch.setattr(Plan, "batch", record)
    return texts


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """It has a template, and has learnt to end its reply to anything."""
    folder = tmp_path_factory.mktemp("chat")
    write_rows(folder / "rows.jsonl", [row | {"completion": "Ok"} for row in CHATS])
    base = native_file(folder / "base.safetensors", "cyberslm", block_size=128)
    settings = (f"data.source={folder}/rows.jsonl", "train.steps=20", "train.lr=0.01")
    tune("chat", *settings, out=str(folder / "run"), base=base)
    return folder / "run"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("chat", [LORA, "train.rehearsal=0.4", "model.dropout=0.1"]),
        ("chat", [LORA, "data.source=corpus.txt", "train.optimizer=muon", "train.average=0.5"]),
        ("chat", ["train.rehearsal=0.4", "data.source=corpus.txt"]),
        ("dpo", [LORA]),
        ("dpo", []),
    ],
)
def test_a_resume_is_exact_without_the_starting_model(here, name, settings):
    whole = tune(name, *settings, *SHORT, out="whole")
    assert tune(name, *settings, *SHORT, stop_at=2).stopped
    Path("base.safetensors").unlink()
    assert tune(name, *settings, *SHORT).before_after == whole.before_after
    assert_identical(here / "run", here / "whole")


@pytest.mark.parametrize(("name", "data"), [("chat", CHATS), ("dpo", PAIRS)])
def test_a_stream_resumes_with_the_context_and_batch_that_its_data_gave(here, name, data):
    settings = (f"data.source=hf:me/{name}", LORA, *SHORT)
    with serving({f"me/{name}": {"train.jsonl": jsonl(data)}}, here):
        tune(name, *settings, out="whole")
        tune(name, *settings, stop_at=2)
        tune(name, *settings)
    assert_identical(here / "run", here / "whole")


def test_a_lora_run_holds_its_base_once_and_opens_alone(here):
    before = our_logits("base.safetensors")
    tune("chat", LORA, *SHORT, "train.lr=0.01")
    Path("base.safetensors").rename("elsewhere")
    Path("run").rename("moved")
    whole_models = [
        path for path in Path("moved").rglob("*.safetensors") if "embed.weight" in load_native(path).tensors
    ]
    assert whole_models == [Path("moved/base/model.safetensors")]
    assert np.array_equal(our_logits("moved/base"), before)
    assert np.abs(our_logits("moved") - before).max() > 0.1
    losses = column(here / "moved", "val_loss")
    assert losses[-1] < losses[0]


def test_the_merged_model_scores_what_training_measured(here, slm):
    tune("chat", LORA, *SHORT, "train.lr=0.01")
    scored = json.loads(slm("eval", "--ckpt=run", "--json").out)
    assert scored["loss"] == pytest.approx(min(column(here / "run", "val_loss")), abs=2e-3)


@pytest.mark.parametrize("harm", ["missing", "damaged", "not the model"])
def test_a_lost_base_is_named_with_the_command_that_restores_it(slm, harm):
    tune("chat", LORA, *SHORT, stop_at=2)
    wanted, copy = our_logits("run"), Path("run/base/model.safetensors")
    copy.unlink()
    if harm == "damaged":
        copy.write_bytes(b"\0" * 100)
    elif harm == "not the model":
        native_file(copy, "smolgpt")
    with pytest.raises(SlmError, match=harm):
        tune("chat", LORA, *SHORT)
    with pytest.raises(SlmError, match=harm) as raised:
        slm_cli.load("run")
    slm(*str(raised.value).partition(": slm ")[2].split())
    assert np.array_equal(our_logits("run"), wanted)
    assert tune("chat", LORA, *SHORT).step == 4


@pytest.mark.parametrize("change", ["train.lora_rank=8", "train.lora_rank=0", "train.rehearsal=0.3"])
def test_a_changed_setting_is_another_run(change):
    tune("chat", LORA, *SHORT, stop_at=2)
    with pytest.raises(SlmError, match=change.partition("=")[0]):
        tune("chat", LORA, *SHORT, change)


def test_a_chat_model_rehearses_its_own_answers_unless_told_not_to(slm, chat_model, batches):
    command = (*COMMAND[:2], f"--init-from={chat_model}", *COMMAND[3:5], "--set=train.epochs=1")
    assert "train.rehearsal=0" in slm(*command, "--out=on").err
    seen = "".join(batches.values())
    rehearsed = [
        prompt for prompt in rehearsal.everyday_prompts() if f"{prompt}\n\n### Assistant:\nOk" in seen
    ]
    assert rehearsed and sum(row["prompt"] in seen for row in CHATS) == 27  # on top of a whole epoch

    batches.clear()
    assert "Rehearsal" not in slm(*command, "--out=off", "--set=train.rehearsal=0").err
    assert "Ok" not in "".join(batches.values())


def test_a_model_that_does_not_chat_rehearses_nothing(slm):
    assert "ehears" not in slm(*COMMAND).err
    base = load_native(Path("base.safetensors"))
    with_template = base.tokenizer.with_settings(chat_template=slm_cli.load("run").tokenizer.chat_template)
    save_native(Path("base.safetensors"), base.config, base.weights, with_template)
    err = slm(*COMMAND[:-1], "--out=templated").err
    assert "nothing is rehearsed" in err and "Rehearsal" not in err
    assert column(Path("templated"), "step") == column(Path("run"), "step") and "frozen" not in err


def test_a_chat_models_embeddings_stay_frozen_through_a_resume(here, chat_model):
    def embedding(path):
        return load_native(Path(path, "latest.safetensors")).weights["embed.weight"]

    start = load_native(chat_model / "best.safetensors").weights["embed.weight"]
    tune("chat", *SHORT, base=chat_model, out="whole")
    tune("chat", *SHORT, base=chat_model, stop_at=2)
    tune("chat", *SHORT, base=chat_model)
    assert_identical(here / "run", here / "whole")
    assert np.array_equal(embedding("run"), start)
    tune("chat", *SHORT, "train.freeze_embeddings=false", base=chat_model, out="thawed")
    assert not np.array_equal(embedding("thawed"), start)


def test_the_closing_report_shows_held_out_prompts_before_and_after(slm, chat_model, batches):
    result = tune(
        "chat", "train.steps=15", "train.lr=0.01", "train.rehearsal=0", "log.prompt=Hi", base=chat_model
    )
    assert [each.kind for each in result.before_after] == ["Held out"] * 3 + ["Unrelated", "Prompt"]
    for each in result.before_after[:3]:
        assert {"prompt": each.prompt, "completion": each.expected} in CHATS
        assert each.prompt not in "".join(batches.values())
        assert (each.before, each.after) == ("Ok", "It i…")
    assert previews.UNRELATED_QUESTION not in rehearsal.everyday_prompts()
    slm("convert", "run/latest.safetensors", "shared.safetensors")
    assert result.before_after[0].prompt.encode() not in Path("shared.safetensors").read_bytes()


def test_tuning_on_text_gives_the_model_its_bos_in_training_eval_and_the_report(slm):
    base = load_native(Path("base.safetensors"))
    save_native(Path("bos.safetensors"), base.config, base.tensors, base.tokenizer.with_settings(bos_id=1))
    result = tune(
        "tiny", "data.source=corpus.txt", "train.steps=2", "train.eval_tokens=1M", base="bos.safetensors"
    )
    assert [
        each.ids[0] for each in previews.read_previews(load_native(Path("run/latest.safetensors")).state)
    ] == [1] * 3
    scored = json.loads(slm("eval", "--ckpt=run", "--backend=torch", "--json").out)
    assert scored["loss"] == pytest.approx(result.rows[-1]["val_loss"], rel=1e-5)


def test_a_long_conversation_keeps_its_reply_and_short_ones_keep_small_batches(batches):
    write_tuning_project(block_size=4096)
    write_rows("chat.jsonl", [*CHATS, {"prompt": "word " * 300, "completion": "The very end."}])
    tune("chat", "train.epochs=1", "data.val_fraction=0")
    assert "The very end." in "".join(batches.values())
    assert load_native(Path("run/latest.safetensors")).info["tuning"]["context"] == 256


@pytest.mark.parametrize(
    ("settings", "remedy"), [([], "Shorten or split"), (["train.context=64"], "train.context")]
)
def test_a_reply_that_cannot_fit_is_warned_of(caplog, settings, remedy):
    write_rows("chat.jsonl", [*CHATS, {"prompt": "word " * 30, "completion": "Lost."}])
    tune("chat", "train.steps=1", *settings)
    assert "lost in 1 of the conversations" in caplog.text and remedy in caplog.text


@pytest.mark.parametrize("settings", [[], [LORA]])
def test_dpo_starts_at_even_odds_and_learns_a_preference(here, slm, settings):
    tune("dpo", *settings, "train.lr=0.001")
    losses, accuracies = column(here / "run", "val_loss"), column(here / "run", "val_accuracy")
    assert (losses[0], accuracies[0]) == (pytest.approx(math.log(2)), 0.5)
    assert losses[-1] < 0.5 and accuracies[-1] == 1
    assert json.loads(slm("eval", "--ckpt=run", "--json").out)["loss"] > 0


@pytest.mark.parametrize("settings", [[], [LORA]])
def test_a_larger_budget_scores_new_pairs_with_the_starting_model(settings):
    def reference(folder):
        return baseline.Baseline.from_save(load_native(Path(folder, "latest.safetensors"))).reference

    tune("dpo", *settings, "train.lr=0.01", "train.steps=1")
    assert len(reference("run")) == 8 + 3
    shutil.copytree("run", "copy")
    tune("dpo", *settings, "train.lr=0.01", "train.steps=4")
    tune("dpo", *settings, "train.lr=0.01", "train.steps=4", out="whole")
    assert reference("run").keys() == reference("whole").keys()
    assert all(np.allclose(reference("run")[key], pair) for key, pair in reference("whole").items())
    if not settings:
        shutil.copy("whole/best.safetensors", "base.safetensors")
        with pytest.raises(SlmError, match="has changed since"):
            tune("dpo", "train.lr=0.01", "train.steps=4", out="copy")


def test_dpo_reads_text_and_messages_alike_and_counts_what_it_skips(here, slm):
    def turn(role, text):
        return {"role": role, "content": text}

    tune("dpo", "train.steps=1", out="text")
    whole = [
        {side: [turn("user", row["prompt"]), turn("assistant", row[side])] for side in ("chosen", "rejected")}
        for row in PAIRS
    ]
    write_rows("dpo.jsonl", [*whole, {"prompt": "Hm?", "chosen": "Same.", "rejected": "Same."}])
    err = slm(
        "train",
        "dpo",
        *COMMAND[2:3],
        "--data=dpo.jsonl",
        *COMMAND[4:],
        "--set=train.steps=1",
        "--set=train.precision=fp32",
    ).err
    assert "1 with the same reply on both sides" in " ".join(err.split()) and "accuracy" in err
    assert rows(here / "run") == rows(here / "text")


@pytest.mark.parametrize(
    ("source", "message"),
    [("chat.jsonl", "chat.jsonl, line 1 is not a preference pair"), ("corpus.txt", "not a preference pair")],
)
def test_dpo_refuses_other_data(source, message):
    with pytest.raises(SlmError, match=message):
        tune("dpo", f"data.source={source}")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dpo", {}, "DPO needs a trained model"),
        ("tiny", {"lora_rank": "8"}, "lora_rank needs a trained model"),
        ("chat", {"init_from": "x", "beta": "0.1"}, "only to DPO"),
        ("chat", {"init_from": "x", "lora_alpha": "8"}, "only to adapters"),
        ("dpo", {"init_from": "x", "rehearsal": "0.1"}, "does not rehearse"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(name, settings, message):
    with pytest.raises(SlmError, match=message):
        load_recipe(name, [("train", *setting) for setting in settings.items()])
