"""Decoding SmolGPT on a GPU against transformers, with the same random weights. Needs no network.

python -m benchmarks.generate_gpu [--device cuda] [--small]
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks.common import Row, alternate, print_rows
from benchmarks.stock import as_transformers
from slm_cli.arch.zoo import preset
from slm_cli.decode.cuda_graph import GraphBackend
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.model.device import inference_dtype, pick_device
from slm_cli.model.transformer import Transformer
from slm_cli.text.vocabularies import word_tokenizer

PROMPT_TOKENS = 16
SAMPLING = {"temperature": 0.8, "top_p": 0.9}


def measure(device: str | torch.device, small: bool) -> list[Row]:
    """Tokens a second over a whole call: prefill, decoding and sampling. Ours also makes the text."""
    device = pick_device(str(device))
    sizes = {"n_layer": 2, "n_embd": 128, "vocab_size": 1000} if small else {}
    config = preset("smolgpt", residual_init="scaled", **sizes)  # as it starts, its blocks would do nothing
    torch.manual_seed(0)
    model = Transformer(config).eval()
    peer = as_transformers(model).to(device, inference_dtype(device))
    model.to(device, inference_dtype(device))
    tokenizer = word_tokenizer([f"w{index}" for index in range(config.vocab_size)])
    new_tokens, rounds = (8, 1) if small else (256, 3)
    rows = []
    for batch in (1, 64):
        prompts = (
            np.random.default_rng(batch).integers(config.vocab_size, size=(batch, PROMPT_TOKENS)).tolist()
        )
        backends = {"slm cuda-graph": GraphBackend(model), "slm torch": TorchBackend(model)}
        if not small:
            backends["slm cuda-graph --compile"] = GraphBackend(model, compile=True)
        contenders = {
            name: partial(_ours, Engine(backend, tokenizer), prompts, new_tokens)
            for name, backend in backends.items()
        }
        contenders["transformers"] = partial(_theirs, peer, prompts, new_tokens)
        for warm_up in contenders.values():
            warm_up()
        rows += alternate(f"Decode SmolGPT, batch {batch}", "tokens/s", contenders, rounds)
    return rows


def _ours(engine: Engine, prompts: list[list[int]], new_tokens: int) -> float:
    engine.forget_prefixes()
    start = time.perf_counter()
    sampling = Sampling(max_new_tokens=new_tokens, ignore_eos=True, **SAMPLING)
    completions = engine.generate([Prompt("", ids) for ids in prompts], sampling)
    return sum(len(completion.token_ids) for completion in completions) / (time.perf_counter() - start)


def _theirs(peer: PreTrainedModel, prompts: list[list[int]], new_tokens: int) -> float:
    start = time.perf_counter()
    ids = torch.tensor(prompts, device=peer.device)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, **SAMPLING}
    output = peer.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
    return output[:, PROMPT_TOKENS:].numel() / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--small", action="store_true", help="a tiny model, to check the benchmark itself")
    print_rows(measure(**vars(parser.parse_args())))
