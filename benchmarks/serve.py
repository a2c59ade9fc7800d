"""`slm serve` beside llama-server and beside the Python API, on streamed chat replies in 8 bits.

python -m benchmarks.serve --llama-server PATH     a llama-server that was built for this CPU
python -m benchmarks.serve --tasks schema          constrained output beside free output
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import slm_cli
from benchmarks.common import SLM, Row, alternate, print_rows, process_seconds
from benchmarks.servers import http_request, open_request, running
from slm_cli.machine import usable_cpus

NEW_TOKENS = 128
CLIENTS = 16
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama-server's defaults
_WORDS = [
    "river",
    "market",
    "winter",
    "engine",
    "garden",
    "letter",
    "doctor",
    "island",
    "castle",
    "forest",
    "mirror",
    "bridge",
]
_FIELDS = {"full_name": "string", "age_in_years": "integer", "home_city": "string", "is_married": "boolean"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in _FIELDS.items()}, "required": list(_FIELDS)}
_rng = random.Random(0)


class Reply(NamedTuple):
    first_token_s: float
    tokens: int
    longest_gap_s: float


def fresh_question(words: int = 24) -> list[dict[str, str]]:
    """Only the template's opening can come from a cache."""
    return [
        {"role": "user", "content": " ".join(_rng.choices(_WORDS, k=words)) + ": write a story of these."}
    ]


async def streamed_reply(port: int, words: int = 24, tokens: int = NEW_TOKENS, delay: float = 0) -> Reply:
    await asyncio.sleep(delay)
    body = {"messages": fresh_question(words), "max_tokens": tokens, "ignore_eos": True, **SAMPLING}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    moments, usage = [time.perf_counter()], None
    reader, writer = await open_request(port, http_request("/v1/chat/completions", body))
    async for line in reader:
        if line.startswith(b"data: [DONE]"):
            break
        if line.startswith(b"data: {"):
            chunk = json.loads(line.removeprefix(b"data: "))
            usage = chunk.get("usage") or usage
            if any(choice["delta"].get("content") or choice["finish_reason"] for choice in chunk["choices"]):
                moments.append(time.perf_counter())
    writer.close()
    assert usage and usage["completion_tokens"] == tokens, usage
    gaps = [after - before for before, after in pairwise(moments[1:])]
    return Reply(moments[1] - moments[0], tokens, max(gaps, default=0))


async def _together(*replies: Any) -> list[Reply]:
    return await asyncio.gather(*replies)


def served_rate(port: int, clients: int) -> float:
    """From the first request to the last token, so prompts count too."""
    start = time.perf_counter()
    replies = asyncio.run(_together(*(streamed_reply(port) for _ in range(clients))))
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - start)


def python_rate(model: slm_cli.Model, clients: int) -> float:
    start, questions = time.perf_counter(), [fresh_question() for _ in range(clients)]
    model.chat_many(questions, max_new_tokens=NEW_TOKENS, ignore_eos=True, **SAMPLING)
    return clients * NEW_TOKENS / (time.perf_counter() - start)


def first_token_ms(port: int, clients: int, words: int) -> float:
    replies = asyncio.run(_together(*(streamed_reply(port, words, tokens=2) for _ in range(clients))))
    return 1000 * statistics.median(reply.first_token_s for reply in replies)


def pause_ms(port: int) -> float:
    """The longest pause in a stream, while another client's prompt of about 1,000 tokens is read."""
    stream, _ = asyncio.run(_together(streamed_reply(port), streamed_reply(port, 1000, tokens=1, delay=0.2)))
    return 1000 * stream.longest_gap_s


def serving(ckpt: str, llama_server: Path | None, tasks: list[str], rounds: int) -> Iterator[Row]:
    with ExitStack() as stack:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        commands: dict[str, list[object]] = {
            "slm serve": [*SLM, "serve", "--ckpt", ckpt, "--quantize=int8", "--draft=off"]
        }
        if llama_server:
            gguf = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
            process_seconds(*SLM, "convert", ckpt, gguf, "--dtype=q8_0")
            for flash in ("on", "off"):
                commands[f"llama-server, flash attention {flash}"] = [
                    *(llama_server, "--model", gguf, "--threads", usable_cpus(), "--flash-attn", flash),
                    *("--parallel", CLIENTS, "--ctx-size", CLIENTS * 1280),
                ]
        ports = {
            name: stack.enter_context(running(command, **quiet)).port for name, command in commands.items()
        }
        for port in ports.values():
            served_rate(port, 1)

        def each(measure: Callable[..., float], *args: int) -> dict[str, Callable[[], float]]:
            return {name: partial(measure, port, *args) for name, port in ports.items()}

        if "rate" in tasks:
            model = slm_cli.load(ckpt, quantize="int8", draft="off")
            python_rate(model, 1)
            for clients in (1, CLIENTS):
                contenders = each(served_rate, clients) | {"Python API": partial(python_rate, model, clients)}
                yield from alternate(f"{clients} at once", "tokens/s", contenders, rounds)
        if "latency" in tasks:
            for clients, words in ((1, 24), (1, 500), (CLIENTS, 24)):
                task = f"First token, {clients} at once, {words} words"
                yield from alternate(task, "ms", each(first_token_ms, clients, words), rounds)
            yield from alternate("Pause beside a long prompt", "ms", each(pause_ms), rounds)


def constrained(ckpt: str, rounds: int) -> Iterator[Row]:
    model = slm_cli.load(ckpt, quantize="int8", draft="off")
    question = "Give this as JSON: Ada Lovelace, 36, is married and lives in London."

    def rate(clients: int, **options: Any) -> float:
        start = time.perf_counter()
        replies = model.chat_many([question] * clients, **options)
        return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)

    schema = {"json_schema": SCHEMA | {"type": "object"}, "temperature": 0.3}
    tokens = len(model.chat(question, **schema).token_ids)
    free = {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 0.3}
    prose = {"regex": "[^#]{999}", "max_new_tokens": tokens, "temperature": 0.3}
    rate(1, **prose)
    for clients in (1, CLIENTS):
        kinds = {"schema": schema, "a regex that forces nothing": prose, "free": free}
        contenders = {name: partial(rate, clients, **options) for name, options in kinds.items()}
        yield from alternate(f"{clients} at once", "tokens/s", contenders, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ckpt", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument(
        "--tasks", nargs="+", choices=("rate", "latency", "schema"), default=["rate", "latency"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if "schema" in args.tasks:
        print_rows(constrained(args.ckpt, args.rounds))
    if set(args.tasks) - {"schema"}:
        print_rows(serving(args.ckpt, args.llama_server, args.tasks, args.rounds))


if __name__ == "__main__":
    main()
