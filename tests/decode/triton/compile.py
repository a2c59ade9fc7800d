"""Compiles the Triton kernels for GPUs that are not there.

python -m tests.decode.triton.compile [--wide] [75 ...]

It replaces Triton's driver, so it needs a process of its own.
"""

import argparse
import re
from dataclasses import replace
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from slm_cli.arch.lookups import looks_back
from slm_cli.arch.zoo import PRESETS
from slm_cli.decode.triton.forward import ForwardPass
from slm_cli.decode.triton.launch import Gpu, compile_in_parallel
from slm_cli.decode.triton.sampler import DeviceSamplers
from slm_cli.model.transformer import Transformer
from tests.models import small_config

# The most shared memory for one block, in KiB, from the table of compute capabilities in NVIDIA's CUDA guide.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
QWEN = replace(
    PRESETS["cyberslm"], vocab_size=151936, n_embd=1024, n_head=16, n_kv_head=8, head_dim=128, ffn_dim=3072,
    qk_norm=True,
)  # fmt: skip
ODD = replace(
    QWEN, vocab_size=1001, n_embd=150, n_head=39, n_kv_head=1, head_dim=130, ffn_dim=17001, bias=True
)
GEMMA = small_config(
    "gemma3", vocab_size=262144, n_embd=1152, n_head=4, n_kv_head=1, head_dim=256, ffn_dim=6912
)
PYTHIA = small_config("gpt_neox", vocab_size=50304, n_embd=1024, n_head=16, rope_dim=16)
CONFIGS = PRESETS | {"qwen": QWEN, "odd": ODD, "gemma": GEMMA, "pythia": PYTHIA}
SHAPES = [(1, True), (16, True), (32, True), (64, True), (256, True), (16, False), (256, False)]
# By default each GPU gets every kernel once, and the GPUs share out the kinds of block and the tile sizes.
QUICK = {75: "gemma", 80: "minigpt", 86: "qwen", 89: "pythia", 90: "smolgpt", 120: "gemma"}


def launches(gpu, config, rows, decoding):
    with torch.device("meta") as device:
        dtype = torch.bfloat16 if gpu.capability >= 80 and not config.needs_fp32 else torch.float32
        model = Transformer(replace(config, n_layer=1, global_layers=()), initialise=False).to(dtype)
        cache = torch.empty((2, config.n_kv_head, 256, config.head_dim), dtype=dtype)
        table = torch.empty((2, 256, config.rotated_dim)) if config.positions == "rope" else None
        history = torch.empty((2, 256), dtype=torch.int64) if looks_back(config) else None
        samplers = DeviceSamplers(2, config.vocab_size, device)
        return ForwardPass(gpu, model, [(cache, cache)], history, table, samplers, rows, decoding).launches


def check(capability, wide):
    gpu = Gpu(capability, SHARED_MEMORY[capability] << 10)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps a target and its kernels for each device
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    if wide:
        chosen = [
            one for config in CONFIGS.values() for shape in SHAPES for one in launches(gpu, config, *shape)
        ]
    else:
        config = CONFIGS[QUICK[capability]]
        one_row, largest = launches(gpu, config, 1, True), launches(gpu, config, 256, True)
        write_kv = launches(gpu, config, 16, False)[2]
        up = (
            6 if config.post_norms else 4 if config.parallel_residual else 5
        )  # the product with the activation
        largest_up = largest[up - 1]  # so many rows need no merge of attention
        chosen = [*one_row[:4], one_row[up], one_row[-1], largest_up, largest[-2], write_kv]
        chosen += [one_row[5]] if config.post_norms else []
        sprint = launches(gpu, PRESETS["sprint"], 1, True)
        chosen += [*sprint[:2], sprint[3], sprint[5]]  # the embedding, its norm, trigrams and queries
    compile_in_parallel(chosen, torch.device("cpu"))
    shared = {}
    for launch in chosen:
        compiled, name = launch.compile(), launch.kernel.fn.__name__
        shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
        assert shared[name] <= gpu.shared_memory, (name, shared[name], launch.variant)
        before, wait, _ = compiled.asm["ptx"].partition("griddepcontrol.wait")
        assert bool(wait) == compiled.metadata.launch_pdl, name
        assert not (wait and re.search(r"\bst\.global", before)), name
    print(capability, *(f"{name}={size}" for name, size in sorted(shared.items())), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=SHARED_MEMORY)
    parser.add_argument("--wide", action="store_true", help="every model and batch size for every GPU")
    arguments = parser.parse_args()
    for capability in arguments.capabilities:
        check(capability, arguments.wide)
