"""`--to ollama`. The tests that take the `ollama` fixture start Ollama itself, and are skipped without it."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slm_cli.checkpoint.export.go_template import learn_go_template
from slm_cli.checkpoint.native import save_native
from slm_cli.checkpoint.open import open_checkpoint
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.simple import Chars
from slm_cli.text.templates import CYBERSLM_TEMPLATE, PLAIN_TEMPLATE
from slm_cli.text.vocabularies import load_tokenizer
from tests.checkpoint.foreign import native_file, our_logits
from tests.models import random_weights, small_config
from tests.text.conftest import MISTRAL, ZEPHYR, llama_folder
from tests.text.families import (
    CHATML,
    DATED,
    GEMMA,
    THINKING,
    gemma_like,
    llama3_like,
    pythia_like,
    qwen_like,
)

TEXTS = [
    "Hi",
    " \n Two  words,\n\n    and 12345\tmore.\r\n ",
    '\u3000"é" {{ 你好 }} \\n\xa0',
    "<think>a</think>\n\nb",
]
TEMPLATES = [PLAIN_TEMPLATE, CYBERSLM_TEMPLATE, ZEPHYR, MISTRAL, CHATML, THINKING, GEMMA]


def conversation(texts, has_system):
    roles = ["system"] * has_system + ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def conversations():
    """Of one, two and three turns, with and without a system message."""
    for has_system in (False, True):
        for length in (1, 3, 5):
            texts = [TEXTS[(length + at) % len(TEXTS)] for at in range(length + has_system)]
            yield conversation(texts, has_system)


@pytest.fixture
def export(slm, tmp_path):
    def run(tokenizer, name="cyberslm", *options, status=0, **overrides):
        source = native_file(tmp_path / "source.safetensors", name, tokenizer, block_size=512, **overrides)
        run.err = slm("convert", source, tmp_path / "out", "--to", "ollama", *options, status=status).err
        return source, tmp_path / "out"

    return run


@pytest.mark.parametrize("source", TEMPLATES, ids=range(len(TEMPLATES)))
def test_the_table_of_steps_renders_what_the_jinja_does(source):
    tokenizer = load_tokenizer("bytes").with_settings(chat_template=source)
    jinja, learnt = ChatTemplate(tokenizer), learn_go_template(tokenizer)
    text = st.lists(st.sampled_from([*" \n\u2003'", "</think>"])).map("".join)

    @given(
        st.lists(st.tuples(text, text).map("x".join), min_size=14, max_size=14),
        st.integers(0, 6),
        st.booleans(),
    )
    def check(texts, turns, has_system):
        messages = conversation(texts[: 2 * turns + 1 + has_system], has_system)
        assert learnt.render(messages) == jinja.render(messages, {}, add_generation_prompt=True)

    check()


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}", "more than the roles"),
        ("{{ messages[-1].content }}", "more than the roles"),
        ("{% for m in messages %}{{ m.content | lower }}{% endfor %}", "changes the text"),
        ("{% for m in messages %}{{ m.content | replace('\\n\\n', '\\n') }}{% endfor %}", "changes the text"),
        ("{{ strftime_now('%H') }}{% for m in messages %}{{ m.content }}{% endfor %}", "%H"),
    ],
)
def test_a_template_without_an_equal_is_refused(export, template, cause):
    _, folder = export(load_tokenizer("bytes").with_settings(chat_template=template), status=1)
    assert cause in export.err and "Ollama would not" in export.err and not folder.exists()


def test_a_model_that_ollama_would_run_differently_is_refused(export, cyberslm, byte_level, llama2):
    for tokenizer, name, overrides, cause in (
        (cyberslm, "cyberslm", {}, "NFKC"),
        (Chars.of("abc"), "cyberslm", {}, "no end token"),
        (byte_level, "cyberslm", {"qk_norm": True}, "every Qwen3"),
        (llama2, "gemma3", {}, "every Gemma 3"),
        (None, "gemma3", {}, "each sixth"),
        (None, "mistral", {"qk_norm": True}, "YaRN"),
    ):
        _, folder = export(tokenizer, name, status=1, **overrides)
        assert cause in export.err and not folder.exists()


def test_the_stop_tokens_are_ours_and_no_others(export):
    tokenizer = qwen_like()
    end_of_text, end_of_turn = (tokenizer.controls[name] for name in ("<|endoftext|>", "<|im_end|>"))
    _, folder = export(tokenizer.with_settings(eos_id=end_of_turn))
    theirs = open_checkpoint(folder).tokenizer
    assert theirs.stop_ids == (end_of_turn,) and "<|endoftext|>" not in theirs.controls
    stops = [line for line in (folder / "Modelfile").read_text().splitlines() if "PARAMETER stop" in line]
    assert stops == ['PARAMETER stop "<|im_end|>"']
    export(tokenizer.with_settings(eos_id=end_of_text), "cyberslm", "--force", status=1)
    assert "would stop at <|im_end|>" in export.err


def test_only_the_two_files_of_a_folder_are_replaced(slm, export):
    _, folder = export(None, "cyberslm", "--dtype", "q8_0")
    assert "ollama create" in export.err and "no chat template" in export.err
    (folder / "model.safetensors").write_text("the user's")
    export(None, status=1)
    export(None, "smolgpt", "--force")
    assert sorted(file.name for file in folder.iterdir()) == ["Modelfile", "model.gguf", "model.safetensors"]
    assert open_checkpoint(folder / "model.gguf").family.name == "apertus"
    assert "lost" in slm("convert", folder / "model.gguf", folder, "--to", "ollama", "--force", status=1).err


class Ollama:
    def __init__(self, environment):
        self.environment, self._names = environment, (f"model{number}" for number in count())

    def create(self, folder):
        self.model = next(self._names)
        command = ["ollama", "create", self.model, "-f", folder / "Modelfile"]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def post(self, route, **fields):
        options = {"num_predict": 1, "num_thread": 1, "temperature": 0}
        body = json.dumps({"model": self.model, "stream": False, "options": options, **fields}).encode()
        with self.open(f"api/{route}", body) as response:
            return json.load(response)

    def open(self, path, body=None):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://{self.environment['OLLAMA_HOST']}/{path}", body, timeout=120)

    def prompt(self, messages, **fields):
        rendered = self.post("chat", messages=messages, _debug_render_only=True, **fields)
        return rendered["_debug_info"]["rendered_template"]

    def ids(self, text, tokenizer):
        """Without the start token. `context` holds the reply too, so an end token marks where that begins."""
        marked = text + tokenizer.token_name(tokenizer.eos_id)
        context = self.post("generate", prompt=marked, template="{{ .Prompt }}")["context"]
        return context[: -1 - context[::-1].index(tokenizer.eos_id)]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A server of the test's own, on a free loopback port and with its own folder of models."""
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    home = tmp_path_factory.mktemp("ollama")
    private = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    options = {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    client = Ollama({"PATH": os.environ["PATH"]} | private | options)
    with (home / "log").open("w") as log:
        server = subprocess.Popen(["ollama", "serve"], env=client.environment, stdout=log, stderr=log)
    try:
        for _ in range(300):
            try:
                client.open("").close()
                break
            except OSError:
                time.sleep(0.1)
        yield client
    finally:
        server.terminate()
        server.wait()


def assert_same_in_ollama(ollama, source, folder, tolerance=0.05):
    """The text, its ids, their number in a real request, and the log-probabilities of the next token."""
    ollama.create(folder)
    tokenizer = open_checkpoint(source).tokenizer
    start = list(open_checkpoint(folder).tokenizer.document_start)
    for messages in conversations():
        ids = ChatTemplate(tokenizer).prompt_ids(Chat(messages))
        assert start + ollama.ids(ollama.prompt(messages), tokenizer) == ids
        reply = ollama.post("chat", messages=messages, logprobs=True, top_logprobs=5)
        assert reply["prompt_eval_count"] == len(ids)
        logits = our_logits(source, ids)[-1, : tokenizer.size]
        if "logprobs" in reply:  # there are none for a stop token, or for half a character
            expected = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:5]
            found = [token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]]
            np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize(
    "case", ["own", "bytes", "gpt2", "tinyllama", "mistral", "llama3", "qwen2", "qwen3", "gemma3", "pythia"]
)
def test_ollama_gives_a_conversation_the_ids_and_logits_of_slm(ollama, export, request, tmp_path, case):
    def llama(template):
        vocabulary = request.getfixturevalue("llama2")
        return load_tokenizer(
            llama_folder(tmp_path / "llama", vocabulary, legacy=False, chat_template=template)
        )

    name, tokenizer = {
        "own": lambda: ("smolgpt", request.getfixturevalue("trained")),
        "bytes": lambda: ("cyberslm", None),
        "gpt2": lambda: ("gpt2", request.getfixturevalue("byte_level")),
        "tinyllama": lambda: ("cyberslm", llama(ZEPHYR)),
        "mistral": lambda: ("cyberslm", llama(MISTRAL)),
        "llama3": lambda: ("cyberslm", llama3_like().with_settings(chat_template=DATED)),
        "qwen2": lambda: ("cyberslm", qwen_like().with_settings(chat_template=THINKING)),
        "qwen3": lambda: ("cyberslm", qwen_like().with_settings(chat_template=THINKING)),
        "gemma3": lambda: ("gemma3", gemma_like()),
        "pythia": lambda: ("gpt_neox", pythia_like()),
    }[case]()
    overrides = {
        "mistral": {"rope_scaling": "yarn", "rope_factor": 4.0, "rope_original_context": 12},
        "llama3": {"rope_scaling": "llama3", "rope_factor": 8.0, "rope_original_context": 64},
        "qwen2": {"qkv_bias": True},
        "qwen3": {"qk_norm": True, "rope_scaling": "linear", "rope_factor": 4.0},
        # Ollama 0.24 makes a window one token too wide, so this one is never reached.
        "gemma3": {"n_layer": 6, "global_layers": [5], "sliding_window": 500},
    }.get(case, {})
    assert_same_in_ollama(ollama, *export(tokenizer, name, **overrides))


def test_ollama_turns_thinking_off_and_refuses_roles_that_the_template_does(ollama, export):
    ollama.create(export(qwen_like().with_settings(chat_template=THINKING))[1])
    question = conversation(["Hi"], has_system=False)
    assert ollama.prompt(question, think=False) == ollama.prompt(question) + "<think>\n\n</think>\n\n"
    with pytest.raises(urllib.error.HTTPError) as refusal:
        ollama.prompt([*question, {"role": "tool", "content": "7"}])
    assert b"order of roles" in refusal.value.read()
    with pytest.raises(urllib.error.HTTPError) as refusal:
        ollama.prompt(question, tools=[{"type": "function", "function": {"name": "add"}}])
    assert b"does not support tools" in refusal.value.read()


@pytest.mark.parametrize("qk_norm", [False, True], ids=["llama.cpp", "Ollama's engine"])
def test_ollama_stops_at_each_of_our_stop_tokens_and_at_no_other(ollama, slm, tmp_path, qk_norm):
    """There are more than GGUF has places for, and llama.cpp would add <|endoftext|> by its name."""
    stops = ["<|im_end|>", "<|one|>", "<|two|>", "<|three|>"]
    tokenizer = qwen_like(*stops[1:])
    tokenizer = tokenizer.with_settings(eos_id=tokenizer.controls[stops[0]])
    tokenizer = tokenizer.with_settings(stop_ids=[tokenizer.controls[name] for name in stops])
    config = small_config("cyberslm", vocab_size=tokenizer.size, block_size=512, qk_norm=qk_norm, tied=False)
    for name in (*stops, "<|endoftext|>"):
        weights = random_weights(config)
        weights["embed.weight"][:, 0] = 100  # so that the last hidden state points this way
        weights["head.weight"][tokenizer.controls[name], 0] = 10
        save_native(tmp_path / "model.safetensors", config, weights, tokenizer)
        slm("convert", tmp_path / "model.safetensors", tmp_path / "out", "--to", "ollama", "--force")
        ollama.create(tmp_path / "out")
        reply = ollama.post("chat", messages=conversation(["Hi"], has_system=False))
        assert reply["done_reason"] == ("stop" if name in stops else "length"), name
