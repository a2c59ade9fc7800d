"""What a new user does first, run with an installed `slm`. Between them the steps use every dependency.

The inputs and the right answers come from this process's own libraries, and nothing needs a network.
"""

import csv
import gzip
import json
import os
import subprocess
from functools import partial

import gguf
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.servers import running
from tests.data.hub_server import Hub
from tests.serve.servers import Served

TEXTS = [f"Story {number}: the café's cat counts {number * 7} birds." for number in range(300)]
PROMPT = "Story 12: the café"
NEW_TOKENS = 12
GREEDY = ("--temperature=0", f"--max-new-tokens={NEW_TOKENS}", "--ignore-eos", "--json")
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def try_everything(program, folder):
    slm = partial(run, program, folder)
    assert "generate" in slm("--help")
    assert "--top-p" in slm("generate", "--help")
    try_a_hugging_face_folder(slm, folder)
    try_serving(program, folder)
    try_every_source(slm, folder)
    try_training(slm, folder)


def private_environment(folder):
    return os.environ | {
        "SLM_CACHE": str(folder / "cache"),
        "HF_HOME": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
    }


def run(program, folder, *args, **variables):
    print("slm", *args, flush=True)
    environment = private_environment(folder) | variables
    done = subprocess.run([program, *args], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning:" not in done.stderr, done.stderr  # such as a library's notice of deprecation
    return done.stdout


def write_hugging_face_folder(path):
    """A random Llama with a byte-level tokenizer.json and a chat template, as transformers saves it."""
    library = Tokenizer(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    library.train_from_iterator(TEXTS, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=library, eos_token="<|end|>", chat_template=TEMPLATE)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        max_position_embeddings=128,
        initializer_range=0.2,  # large enough that the next token depends on the whole prompt
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return model, tokenizer


@torch.no_grad()
def greedy_ids(model, prompt_ids):
    ids = list(prompt_ids)
    for _ in range(NEW_TOKENS):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt_ids) :]


def try_a_hugging_face_folder(slm, folder):
    model, tokenizer = write_hugging_face_folder(folder / "llama")
    prompt_ids = tokenizer.encode(PROMPT)
    wanted = greedy_ids(model, prompt_ids)
    slm("convert", "llama", "llama.pt")
    for checkpoint, backend in (("llama", "cpu"), ("llama.pt", "torch")):
        out = slm("generate", f"--ckpt={checkpoint}", f"--backend={backend}", f"--prompt={PROMPT}", *GREEDY)
        assert json.loads(out)["token_ids"] == wanted

    turn = [{"role": "user", "content": "Hello"}]
    rendered = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    reply = json.loads(slm("chat", "--ckpt=llama", "--prompt=Hello", *GREEDY))
    assert reply["token_ids"] == greedy_ids(model, tokenizer.encode(rendered))

    slm("convert", "llama.pt", "exported", "--to=hf")
    assert greedy_ids(AutoModelForCausalLM.from_pretrained(folder / "exported"), prompt_ids) == wanted


def try_serving(program, folder):
    with running([program, "serve", "--ckpt=llama"], cwd=folder, env=private_environment(folder)) as server:
        client = Served(None, server.url)
        assert "<script>" in client.send("/").text
        answer = client.send("/v1/completions", {"prompt": PROMPT, "regex": "yes|no"}).json
        assert answer["choices"][0]["text"] in ("yes", "no")
    assert server.process.returncode == 0


def try_every_source(slm, folder):
    """The same rows must give the same tokens from every kind of file, and from the hub."""
    rows = [{"text": text} for text in TEXTS]
    with gzip.open(folder / "rows.jsonl.gz", "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text"], *([text] for text in TEXTS)])
    (folder / "rows.json").write_text(json.dumps(rows))
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    hub = Hub({"me/stories": {"train.parquet": (folder / "rows.parquet").read_bytes()}})
    at_hub = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    wanted = sum(len(text.encode()) + 1 for text in TEXTS)
    try:
        for source in ("rows.jsonl.gz", "rows.json", "rows.csv", "rows.parquet", "hf:me/stories"):
            summary = json.loads(slm("prepare", source, "--tokenizer=bytes", "--json", **at_hub))
            assert summary["tokens"] in (wanted - 1, wanted), summary  # the last end token is optional
    finally:
        hub.close()


def try_training(slm, folder):
    slm("train", "quickstart", "--set=train.steps=10")
    metrics = (folder / "runs/quickstart/metrics.jsonl").read_text().splitlines()
    losses = [row["val_loss"] for row in map(json.loads, metrics) if "val_loss" in row]
    assert losses[-1] < losses[0]
    slm("train", "chat", "--init-from=runs/quickstart", "--set=train.steps=2")
    (folder / "stories.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    assert 0 < json.loads(slm("eval", "--ckpt=runs/chat", "--data=stories.txt", "--json"))["loss"] < 10
    out = slm("generate", "--ckpt=runs/chat", "--quantize=int8", "--prompt=def ", *GREEDY)
    assert len(json.loads(out)["token_ids"]) == NEW_TOKENS
    slm("convert", "runs/chat", "chat.gguf", "--dtype=q8_0")
    types = {tensor.tensor_type for tensor in gguf.GGUFReader(folder / "chat.gguf").tensors}
    assert gguf.GGMLQuantizationType.Q8_0 in types
