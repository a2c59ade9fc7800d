"""slm and its peers on a CPU, each behind one call: continue these prompts and say how long it took."""

import json
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import slm_cli
from benchmarks.common import process_seconds
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling

CONTEXT, LONG_PROMPT = 1024, 4096
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}


class Timing(NamedTuple):
    prefill: float  # seconds to the first token
    decode: float  # from the first to the last


Prompts = list[list[int]]
Generator = Callable[[Prompts, int], Timing]
"""Called with prompts of one length and the number of new tokens. Greedy, unless said otherwise."""


def _timing(start: float, stamps: list[float]) -> Timing:
    return Timing(stamps[0] - start, stamps[-1] - stamps[0])


_resident: Callable[..., Timing]


def isolated(make: Callable[[], Generator], stack: ExitStack) -> Callable[..., Timing]:
    """Run a contender in a process of its own. Sharing OpenMP with the others costs llama.cpp a quarter."""
    process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    process.submit(_move_in, make).result()
    return lambda *args, **options: process.submit(_generate, *args, **options).result()


def _move_in(make: Callable[[], Generator]) -> None:
    global _resident
    _resident = make()


def _generate(*args: object, **options: float) -> Timing:
    return _resident(*args, **options)


def slm(ckpt: str, threads: int, quantize: str | None) -> Callable[..., Timing]:
    """Through the engine of `slm generate`, which also turns the tokens into text."""
    engine = slm_cli.load(ckpt, backend="cpu", quantize=quantize, threads=threads, draft="off").engine

    def generate(prompts: Prompts, new: int, **options: float) -> Timing:
        sampling = Sampling(max_new_tokens=new, ignore_eos=True, **{"temperature": 0} | options)
        engine.forget_prefixes()
        start = time.perf_counter()
        completions = engine.generate([Prompt("", ids) for ids in prompts], sampling)
        whole, decode = time.perf_counter() - start, max(done.decode_s for done in completions)
        return Timing(whole - decode, decode)

    return generate


def llama_cpp(gguf: Path, threads: int, flash_attention: bool) -> Generator:
    """Through the C interface, since the `Llama` class copies logits and cannot batch."""
    import llama_cpp as llama

    llama.llama_log_set(_quiet_log(), None)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(gguf), llama.llama_model_default_params())
    if not model:
        raise NotImplementedError(f"it cannot load {gguf}")
    batch, sampler = llama.llama_batch_init(LONG_PROMPT, 0, 1), llama.llama_sampler_init_greedy()

    @cache
    def context_for(sequences: int, tokens: int) -> object:
        settings = llama.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = sequences, max(tokens, 256 * sequences)
        settings.n_batch = max(settings.n_batch, tokens)
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        return llama.llama_init_from_model(model, settings)

    def generate(prompts: Prompts, new: int) -> Timing:
        context = context_for(len(prompts), max(CONTEXT, len(prompts[0])))
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        position, stamps, start = 0, [], time.perf_counter()
        for _ in range(new):
            length = len(prompts[0])
            batch.n_tokens = length * len(prompts)
            for row in range(batch.n_tokens):
                sequence, index = divmod(row, length)
                batch.token[row], batch.pos[row] = prompts[sequence][index], position + index
                batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = (
                    1,
                    sequence,
                    index == length - 1,
                )
            if llama.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            last_rows = range(length - 1, batch.n_tokens, length)
            prompts = [[llama.llama_sampler_sample(sampler, context, row)] for row in last_rows]
            position += length
            stamps.append(time.perf_counter())
        return _timing(start, stamps)

    return generate


@cache
def _quiet_log() -> object:
    import llama_cpp as llama

    return llama.llama_log_callback(lambda *message: None)


def ctranslate2(folder: Path, converted: Path, threads: int) -> Generator:
    import ctranslate2 as ct2

    if not converted.exists():
        try:
            ct2.converters.TransformersConverter(str(folder)).convert(str(converted), quantization="int8")
        except ValueError as error:
            raise NotImplementedError("it has no converter for this architecture") from error
    words, config = (
        json.loads((converted / name).read_bytes()) for name in ("vocabulary.json", "config.json")
    )
    special = dict.fromkeys(("bos_token", "eos_token", "unk_token"), words[0])  # it insists on all three
    (converted / "config.json").write_text(json.dumps(config | special))
    generator = ct2.Generator(str(converted), compute_type="int8", intra_threads=threads)

    def generate(prompts: Prompts, new: int) -> Timing:
        texts, stamps = [[words[token] for token in ids] for ids in prompts], []
        start = time.perf_counter()
        generator.generate_batch(
            texts,
            max_length=new,
            end_token=[],
            include_prompt_in_result=False,
            callback=lambda step: stamps.append(time.perf_counter()),
        )
        assert len(stamps) == new * len(prompts)
        return _timing(start, stamps)

    return generate


def openvino(
    folder: Path, converted: Path, int8: bool, threads: int, attention: str, precision: str | None
) -> Generator:
    """By default it computes in bf16 where the CPU has that. "f32" lets it quantise activations instead."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino as ov
    import openvino_genai as genai

    if not converted.exists():
        if not (exporter := shutil.which("optimum-cli")):
            raise NotImplementedError("its converter, optimum-cli from optimum-intel, is not on the path")
        options = "--task", "text-generation-with-past", "--weight-format", "int8" if int8 else "fp16"
        _convert(converted, lambda out: (exporter, "export", "openvino", "--model", folder, *options, out))
    settings = {"INFERENCE_NUM_THREADS": threads, "ATTENTION_BACKEND": attention}
    if precision:
        settings["INFERENCE_PRECISION_HINT"] = precision
    pipeline = genai.LLMPipeline(str(converted), "CPU", **settings)

    def generate(prompts: Prompts, new: int) -> Timing:
        ids = np.array(prompts, np.int64)
        inputs = genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
        config = genai.GenerationConfig(max_new_tokens=new, ignore_eos=True, do_sample=False)
        start = time.perf_counter()
        result = pipeline.generate(inputs, config)
        whole, first = time.perf_counter() - start, result.perf_metrics.get_ttft().mean / 1000
        assert [len(row) for row in result.tokens] == [new] * len(prompts)
        return Timing(first, whole - first)

    return generate


def onnx_runtime(folder: Path, converted: Path, int8: bool, threads: int) -> Generator:
    """Its CPU kernels have no 16-bit floats, so weights as stored become fp32."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    if not converted.exists():
        builder = sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", folder, "-e", "cpu"
        options = "--extra_options", "hf_token=false", "prune_lm_head=true", "accuracy_level=4"
        _convert(converted, lambda out: (*builder, "-o", out, "-p", "int8" if int8 else "fp32", *options))
    config, session = (
        genai.Config(str(converted)),
        {"intra_op_num_threads": threads, "inter_op_num_threads": 1},
    )
    # An end token that greedy decoding does not pick; `min_length` would add work to every step.
    config.overlay(json.dumps({"model": {"eos_token_id": 16, "decoder": {"session_options": session}}}))
    model = genai.Model(config)

    def generate(prompts: Prompts, new: int) -> Timing:
        options = genai.GeneratorParams(model)
        options.set_search_options(do_sample=False, batch_size=len(prompts), max_length=len(prompts[0]) + new)
        generator, stamps, start = genai.Generator(model, options), [], time.perf_counter()
        generator.append_tokens(np.array(prompts, np.int32))
        for _ in range(new):
            generator.generate_next_token()
            stamps.append(time.perf_counter())
        return _timing(start, stamps)

    return generate


def _convert(target: Path, command: Callable[[Path], tuple[object, ...]]) -> None:
    """Run a peer's converter, whose folder gets its name only once it is complete."""
    draft = target.with_suffix(".draft")
    try:
        process_seconds(*command(draft))
    except RuntimeError as error:
        raise NotImplementedError(f"its converter failed: {str(error)[-300:]}") from error
    draft.rename(target)


def transformers(folder: Path, threads: int) -> Generator:
    """In fp32, which is its fastest on most CPUs."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def generate(prompts: Prompts, new: int) -> Timing:
        def stamp(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            stamps.append(time.perf_counter())
            return scores

        torch.set_num_threads(threads)
        ids, stamps, start = torch.tensor(prompts), [], time.perf_counter()
        options = {"max_new_tokens": new, "min_new_tokens": new, "logits_processor": [stamp]}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        return _timing(start, stamps)

    return generate


LLAMA_CPP_SCRIPT = f"""
import sys, llama_cpp
gguf, threads = sys.argv[1], int(sys.argv[2])
model = llama_cpp.llama_model_load_from_file(gguf.encode(), llama_cpp.llama_model_default_params())
settings = llama_cpp.llama_context_default_params()
settings.n_ctx, settings.n_threads, settings.n_threads_batch = {CONTEXT}, threads, threads
context = llama_cpp.llama_init_from_model(model, settings)
prompt = (llama_cpp.llama_token * 8)(*range(1000, 1008))
assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(prompt, 8)) == 0
print(llama_cpp.llama_sampler_sample(llama_cpp.llama_sampler_init_greedy(), context, -1))
"""

TRANSFORMERS_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, prompt, new, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
inputs = tokenizer(prompt, return_tensors="pt")
ids = model.generate(**inputs, max_new_tokens=int(new), min_new_tokens=int(new))
print(tokenizer.decode(ids[0]))
"""
