"""generate, chat and eval as commands, and the Python API, on one small checkpoint."""

import io
import json
import signal
import subprocess
import sys

import pytest

import slm_cli
from slm_cli.checkpoint.native import save_native
from slm_cli.cli.evaluate import wilson_interval
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.fakes import fake_engine, scripted
from tests.models import random_weights, small_config

GREEDY = ("--temperature", 0, "--max-new-tokens", 8, "--ignore-eos", "--device", "cpu")
OPTIONS = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def ckpt(tmp_path_factory):
    config, path = small_config("smolgpt", block_size=128), tmp_path_factory.mktemp("model") / "m.safetensors"
    save_native(path, config, random_weights(config), load_tokenizer("bytes"))
    return path


@pytest.fixture
def use_engine(monkeypatch):
    return lambda engine: monkeypatch.setattr("slm_cli.api.load", lambda *_, **__: slm_cli.Model(engine))


def rows(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_json_has_the_documented_fields_on_both_back_ends(slm, ckpt):
    command = ("generate", "--ckpt", ckpt, "--prompt", "Hi", *GREEDY, "--json")
    [plain], [cpu] = rows(slm(*command)), rows(slm(*command, "--logprobs"))
    [torch] = rows(slm(*command, "--logprobs", "--backend", "torch"))
    fields = {
        "prompt",
        "text",
        "prompt_ids",
        "token_ids",
        "finish_reason",
        "prefill_s",
        "decode_s",
        "cached_tokens",
    }
    assert (set(plain), set(cpu)) == (fields, fields | {"logprobs"})
    assert (cpu["prompt"], cpu["prompt_ids"], cpu["finish_reason"]) == ("Hi", [72, 105], "length")
    assert cpu["text"] == load_tokenizer("bytes").decode(cpu["token_ids"])
    assert cpu["token_ids"] == torch["token_ids"] and len(cpu["token_ids"]) == 8
    assert cpu["logprobs"] == pytest.approx(torch["logprobs"], abs=1e-4)
    assert cpu["prefill_s"] > 0 and cpu["decode_s"] > 0


def test_markup_and_escape_codes_are_shown_as_text(slm, use_engine):
    use_engine(fake_engine(scripted("[red]\x1b[1m", b"\x1b[2J[/red]")))
    result = slm("generate", "--ckpt", "x", "--prompt", "[red]\x1b[1m", "--num-samples", 2)
    assert result.out == "---\n".join(["[red]\\x1b[1m\\x1b[2J[/red]\n"] * 2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "one\n{é} two \n"),
        ("p.txt", "\ufeffone\r\n\r\n{é} two "),
        ("P.JSONL", '\ufeff{"prompt": "one"}\r\n\r\n{"id": 2, "prompt": "{é} two "}'),
        ("no-ending", '{"prompt": "one"}\n{"prompt": "{é} two "}\n'),
    ],
)
def test_prompt_files_as_people_save_them(slm, ckpt, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    found = rows(slm("generate", "--ckpt", ckpt, "--prompts-file", tmp_path / name, *GREEDY, "--json"))
    assert [row["prompt"] for row in found] == ["one", "{é} two "]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "no prompts"),
        (b'{"prompt": "a"}\n{"text": "b"}', "line 2: there is no text"),
        (b'{"prompt": "a"}\n{"prompt"', "line 2"),
        ('{"prompt": "a"}'.encode("utf-16"), "--encoding"),
    ],
)
def test_a_bad_prompt_file_is_refused(slm, ckpt, tmp_path, content, cause):
    (tmp_path / "p.jsonl").write_bytes(content)
    assert cause in slm("generate", "--ckpt", ckpt, "--prompts-file", tmp_path / "p.jsonl", status=1).err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("generate --temperature -1", "temperature"),
        ("generate --temperature nan", "temperature"),
        ("generate --prompt a --prompts-file b", "not both"),
        ("generate --threads 0", "threads"),
        ("generate --device tpu", "tpu"),
        ("chat --top-p 2", "top-p"),
        ("eval", "either"),
        ("eval --data sample:chat --context 129", "128"),
    ],
)
def test_wrong_usage(slm, ckpt, command, cause):
    result = slm(*command.split(), "--ckpt", ckpt, status=2)
    assert cause in result.err and not result.out


def endless(ckpt):
    slm_cli.load(ckpt, device="cpu")  # so that the process has no kernels to compile, and nothing to say
    command = [
        "generate",
        "--ckpt",
        ckpt,
        "--max-new-tokens",
        "1000000000",
        "--ignore-eos",
        "--device",
        "cpu",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-m", "slm_cli", *command], **pipes)
    assert process.stdout.read(1)
    return process


def test_a_closed_pipe_ends_generation_quietly(ckpt):
    with endless(ckpt) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 0)


def test_ctrl_c_ends_generation_quietly(ckpt):
    with endless(ckpt) as process:
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1].strip(), process.returncode) == (b"", 130)


def test_generating_on_a_cpu_needs_no_torch(ckpt):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "slm_cli",
        "generate",
        "--ckpt",
        ckpt,
        "--device",
        "cpu",
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "datasets", "transformers"}


def test_piped_chat_is_the_python_chat(slm, ckpt, monkeypatch):
    typed = "\ufeffHi\r\n\r\nMore\r\n/reset\r\nHi\r\n/exit\r\nunread".encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
    first, second, again = rows(slm("chat", "--ckpt", ckpt, "--system", "Ok", *GREEDY, "--json"))
    assert (again["prompt_ids"], again["text"]) == (first["prompt_ids"], first["text"])
    assert second["cached_tokens"] >= len(first["prompt_ids"])
    turns = [("system", "Ok"), ("user", "Hi"), ("assistant", first["text"]), ("user", "More")]
    messages = [{"role": role, "content": content} for role, content in turns]
    model = slm_cli.load(ckpt, device="cpu")
    assert model.chat(messages, **OPTIONS).token_ids == second["token_ids"]
    assert "".join(model.stream_chat(messages, **OPTIONS)) == second["text"]
    assert len(messages) == 4
    [once] = rows(slm("chat", "--ckpt", ckpt, "--prompt", "Hi", *GREEDY, "--json"))
    assert model.chat("Hi", **OPTIONS).text == once["text"]


def test_ctrl_c_stops_a_reply_but_not_the_chat(slm, use_engine, monkeypatch):
    engine, lines = fake_engine(block_size=256), iter(["first", "second", "/exit"])
    use_engine(engine)
    engine.backend.interrupt_at = 4
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    monkeypatch.setattr("builtins.input", lambda *prompt: next(lines))
    result = slm("chat", "--ckpt", "x", *GREEDY)
    assert "Stopped." in result.err and len(result.out) == 3 + 8 + 1


def test_eval_prints_json_or_a_table(slm, ckpt, tmp_path):
    (tmp_path / "t.txt").write_text("some text " * 30)
    (tmp_path / "q.jsonl").write_text('{"context": "a", "choices": ["b", "c"], "answer": 0}\n' * 2)
    [scores] = rows(slm("eval", "--ckpt", ckpt, "--data", tmp_path / "t.txt", "--context", 64, "--json"))
    assert {"loss", "perplexity", "bits_per_byte"} < set(scores)
    assert (scores["tokens"], scores["context"]) == (299, 64)
    [scores] = rows(slm("eval", "--ckpt", ckpt, "--choices", tmp_path / "q.jsonl", "--json"))
    assert scores["accuracy"] == scores["accuracy_norm"]
    shown = {0: "0.0% (95% interval 0.0% to 65.8%)\n", 1: "100.0% (95% interval 34.2% to 100.0%)\n"}
    assert shown[scores["accuracy"]] in slm("eval", "--ckpt", ckpt, "--choices", tmp_path / "q.jsonl").out


@pytest.mark.parametrize(("right", "trials"), [(20, 20), (0, 20), (1, 2), (1, 1), (81, 263), (2007, 7967)])
def test_the_interval_ends_where_a_score_test_just_rejects(right, trials):
    low, high = wilson_interval(right / trials, trials)
    assert 0 <= low <= right / trials + 1e-12 and right / trials - 1e-12 <= high <= 1 and low < high
    for end in (low, high):
        assert (right / trials - end) ** 2 == pytest.approx(1.96**2 * end * (1 - end) / trials, abs=1e-12)


def test_the_python_api(ckpt):
    model = slm_cli.load(ckpt, device="cpu")
    one, two = model.generate(iter(["a", "b" * 20]), seed=1, max_new_tokens=30)
    assert isinstance(one, slm_cli.Completion)
    assert [two.text] == [done.text for done in model.generate("b" * 20, seed=1, max_new_tokens=30)]
    assert one.text == "".join(model.stream("a", seed=1, max_new_tokens=30))
    assert model.generate([]) == []
    with pytest.raises(slm_cli.SlmError, match="Did you mean max_new_tokens"):
        model.generate("a", max_tokens=3)
    with pytest.raises(slm_cli.SlmError, match="must be text"):
        model.generate([[1, 2]])


def test_eval_scores_the_held_out_half_of_token_files(slm, ckpt, tmp_path):
    (tmp_path / "train.bin").write_bytes(b"a\0" * 50)
    (tmp_path / "val.bin").write_bytes(b"b\0" * 20)
    result = slm("eval", "--ckpt", ckpt, "--data", tmp_path, "--max-tokens", "1k", "--json")
    assert rows(result)[0]["tokens"] == 19 and "validation files" in result.err


def test_a_name_that_starts_with_a_tilde_is_no_home_folder(slm, ckpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~draft.txt").write_text("Some text")
    slm("convert", ckpt, "~copy.safetensors")
    slm("prepare", "~draft.txt", "--tokenizer", "bytes", "--out", "~tokens")
    command = ("generate", "--ckpt", "~copy.safetensors", "--prompts-file", "~draft.txt", *GREEDY)
    assert slm(*command).out.startswith("Some text")
    assert "no tokenizer file ~none" in slm(*command, "--tokenizer", "~none", status=1).err


@pytest.mark.parametrize("command", [("generate", "--prompts-file"), ("eval", "--choices")])
def test_an_unknown_encoding_is_wrong_usage(slm, ckpt, command):
    assert "klingon" in slm(*command, "a.jsonl", "--ckpt", ckpt, "--encoding", "klingon", status=2).err


def test_chat_with_closed_input(slm, ckpt, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "--prompt" in slm("chat", "--ckpt", ckpt, status=2).err
