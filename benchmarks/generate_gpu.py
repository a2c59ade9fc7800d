"""Decoding on a GPU against transformers, with the same random weights. Needs no network.

python -m benchmarks.generate_gpu [--device cuda] [--small]

Every figure is through the engine, with top-p sampling and detokenising.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks.common import SLM, Row, alternate, print_rows, process_seconds
from benchmarks.stock import as_transformers
from slm_cli.arch.zoo import preset
from slm_cli.checkpoint.native import save_native
from slm_cli.decode.cuda_graph import GraphBackend
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.model.device import inference_dtype, pick_device
from slm_cli.model.transformer import Transformer
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import word_tokenizer

SAMPLING = {"temperature": 0.8, "top_p": 0.9}
PEER_TOKENS = 32  # transformers takes as long for these as the others do for many more
MODELS = {
    "SmolGPT": ("smolgpt", {"residual_init": "scaled"}),  # as it starts, its blocks would do nothing
    "Qwen3-0.6B's shape": (
        "cyberslm",
        {
            "vocab_size": 151_936, "n_layer": 28, "n_embd": 1024, "n_head": 16, "n_kv_head": 8,
            "head_dim": 128, "ffn_dim": 3072, "qk_norm": True,
        },
    ),
}  # fmt: skip
# The sequences at once, and the tokens in each prompt.
SHAPES = {"SmolGPT": [(1, 16), (1, 768), (64, 16), (256, 16)], "Qwen3-0.6B's shape": [(1, 16)]}
PEER_SHAPES = [(1, 16), (64, 16)]


def measure(device: str | torch.device, small: bool) -> Iterator[Row]:
    device = pick_device(str(device))
    sizes = {"n_layer": 2, "n_embd": 128, "vocab_size": 1000, "block_size": 32} if small else {}
    new_tokens, rounds = (8, 1) if small else (256, 3)
    with_triton = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    for name in MODELS:
        config = preset(MODELS[name][0], **MODELS[name][1] | sizes)
        torch.manual_seed(0)
        with device:
            model = Transformer(config).eval()
        dtype = inference_dtype(device, config)
        peer = as_transformers(model).to(device, dtype) if name == "SmolGPT" else None
        model.to(dtype)
        tokenizer = word_tokenizer([f"w{index}" for index in range(config.vocab_size)])
        engines = {"slm cuda-graph": Engine(GraphBackend(model), tokenizer)}
        if with_triton:
            from slm_cli.decode.triton.backend import TritonBackend

            if name == "SmolGPT":
                yield from _start_up(model, tokenizer, device)
            engines = {"slm triton": Engine(TritonBackend(model), tokenizer)} | engines
        for batch, depth in SHAPES[name][: 1 if small else None]:
            prompts = np.random.default_rng(batch).integers(config.vocab_size, size=(batch, depth)).tolist()
            contenders = {
                label: partial(_ours, engine, prompts, new_tokens) for label, engine in engines.items()
            }
            if peer and (batch, depth) in PEER_SHAPES:
                contenders["transformers"] = partial(_theirs, peer, prompts, min(new_tokens, PEER_TOKENS))
            for warm_up in contenders.values():
                warm_up()
            yield from alternate(
                f"Decode {name}, batch {batch}, depth {depth}", "tokens/s", contenders, rounds
            )
            if batch == 1:
                waits = {label: partial(_first_token, engine, prompts) for label, engine in engines.items()}
                yield from alternate(f"First token of {name} after {depth}", "ms", waits, rounds)
        if with_triton and not engines["slm triton"].backend.uses_triton:
            raise RuntimeError("the Triton back end stepped down, so its figures are those of cuda-graph")


def _start_up(model: Transformer, tokenizer: Tokenizer, device: torch.device) -> Iterator[Row]:
    """A whole process that writes one token, with an empty cache of kernels and then with a full one."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TRITON_CACHE_DIR=folder):
        ckpt = Path(folder, "model.safetensors")
        save_native(ckpt, model.config, model.weights(), tokenizer)
        command = *SLM, "generate", "--ckpt", ckpt, "--backend", "triton", "--device", device
        command += "--prompt", "w1", "--max-new-tokens", 1
        for when in ("the first time", "afterwards"):
            yield Row(f"Ready to decode SmolGPT, {when}", "slm triton", [process_seconds(*command)], "s")


def _ours(engine: Engine, prompts: list[list[int]], new_tokens: int) -> float:
    """One sequence is timed from its first token to its last, and a batch over the whole call."""
    engine.forget_prefixes()
    start = time.perf_counter()
    sampling = Sampling(max_new_tokens=new_tokens, ignore_eos=True, **SAMPLING)
    completions = engine.generate([Prompt("", ids) for ids in prompts], sampling)
    if len(prompts) == 1:
        return (new_tokens - 1) / completions[0].decode_s
    return sum(len(completion.token_ids) for completion in completions) / (time.perf_counter() - start)


def _first_token(engine: Engine, prompts: list[list[int]]) -> float:
    engine.forget_prefixes()
    return 1e3 * engine.generate(Prompt("", prompts[0]), Sampling(max_new_tokens=1, **SAMPLING))[0].prefill_s


def _theirs(peer: PreTrainedModel, prompts: list[list[int]], new_tokens: int) -> float:
    """Over the whole call, in which a prompt this short costs one step."""
    start = time.perf_counter()
    ids = torch.tensor(prompts, device=peer.device)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, **SAMPLING}
    output = peer.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
    return output[:, ids.shape[1] :].numel() / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--small", action="store_true", help="a tiny model, to check the benchmark itself")
    print_rows(measure(**vars(parser.parse_args())))
