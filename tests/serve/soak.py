"""Good, broken and abandoned requests at once. No good one may be lost, and memory may not grow.

python -m tests.serve.soak 10000
"""

import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

import slm_cli
from benchmarks.common import SLM
from benchmarks.servers import http_request, open_request, running
from slm_cli.checkpoint.native import save_native
from slm_cli.text.vocabularies import load_tokenizer
from tests.models import random_weights, small_config

CLIENTS = 24
ALLOWED_GROWTH = 8 << 20  # after the first fifth; a leak of 1 kB a request would pass it


def good_request(rng, model):
    """A path, a body, and the texts that the Python API gives for it."""
    text = "".join(rng.choices("ab é", k=rng.choice([1, 20, 300])))
    options = {"seed": rng.randrange(10**6), "temperature": rng.choice([0, 1])}
    options |= rng.choice(
        [{}, {}, {"regex": f"{rng.randrange(10**6)}[a-z]+"}, {"logit_bias": {97: 3}}, {"stop": "a"}]
    )
    count, samples = rng.randrange(1, 20), rng.choice([1, 1, 3])
    body = options | {"max_tokens": count, "n": samples, "stream": rng.random() < 0.5}
    if rng.random() < 0.5:
        expected = model.chat_many([text], max_new_tokens=count, num_samples=samples, **options)
        return (
            "/v1/chat/completions",
            body | {"messages": [{"role": "user", "content": text}]},
            [done.text for done in expected],
        )
    expected = model.generate(text, max_new_tokens=count, num_samples=samples, **options)
    echo = rng.random() < 0.2
    body |= {"prompt": text} | ({"echo": True, "logprobs": 2} if echo else {})
    return "/v1/completions", body, [text * echo + done.text for done in expected]


def texts_of(response, body):
    head, _, payload = response.partition(b"\r\n\r\n")
    assert head.split()[1] == b"200", response
    assert not body["stream"] or payload.endswith(b"data: [DONE]\n\n"), response
    lines = (
        [line.removeprefix(b"data: ") for line in payload.split(b"\n\n")[:-2]]
        if body["stream"]
        else [payload]
    )
    texts = [""] * body["n"]
    for choice in (choice for line in lines for choice in json.loads(line)["choices"]):
        message = choice.get("delta") or choice.get("message") or {}
        texts[choice["index"]] += choice.get("text") or message.get("content") or ""
    return texts


async def send_good(port, rng, model):
    path, body, expected = good_request(rng, model)
    reader, writer = await open_request(port, http_request(path, body))
    assert texts_of(await reader.read(), body) == expected, body
    writer.close()


async def send_broken(port, rng, model):
    bodies = [
        b"{",
        rng.randbytes(200),
        {"prompt": "a" * 5000},
        {"prompt": [10**9]},
        {"prompt": "a", "other": 1},
    ]
    bodies += [
        {"prompt": "a", "regex": f"({rng.random()}"},
        {"prompt": "a", "stream": True, "logit_bias": {999: 1}},
    ]
    requests = [*(http_request("/v1/completions", body) for body in bodies), b"\0 not HTTP\r\n\r\n"]
    reader, writer = await open_request(port, rng.choice([*requests, http_request(f"/{rng.random()}", b"")]))
    assert (await reader.read()).split()[1] in (b"400", b"404")
    writer.close()


async def send_and_leave(port, rng, model):
    body = {
        "prompt": "a" * rng.choice([1, 400]),
        "max_tokens": 500,
        "ignore_eos": True,
        "stream": rng.random() < 0.5,
    }
    request = http_request("/v1/completions", body | {"n": rng.choice([1, 4])})
    _, writer = await open_request(port, request[: rng.choice([20, -5, None, None, None])])
    await asyncio.sleep(rng.choice([0, 0.002, 0.05]))
    rng.choice([writer.close, writer.transport.abort])()


async def soak(server, model, count):
    process, rng, sent, memory = psutil.Process(server.process.pid), random.Random(0), Counter(), []

    async def client(limit):
        while sent.total() < limit:
            kind = rng.choice([send_good, send_good, send_broken, send_and_leave])
            sent[kind.__name__] += 1
            await asyncio.wait_for(kind(server.port, rng, model), 300)

    for fifth in range(1, 6):
        await asyncio.gather(*(client(count * fifth // 5) for _ in range(CLIENTS)))
        await asyncio.sleep(1)
        memory.append(process.memory_info().rss)
        print(
            f"{dict(sent)}: {memory[-1] / 1e6:.1f} MB, {len(process.net_connections())} sockets", flush=True
        )
    assert memory[-1] - memory[0] < ALLOWED_GROWTH
    assert len(process.net_connections()) == 1
    busy = sum(process.cpu_times()[:2])
    await asyncio.sleep(1)
    assert sum(process.cpu_times()[:2]) - busy < 0.1, "an abandoned request is still running"


def main(count):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        config, ckpt = small_config("smolgpt", block_size=1024), Path(scratch) / "model.safetensors"
        save_native(ckpt, config, random_weights(config), load_tokenizer("bytes"))
        model = slm_cli.load(ckpt, device="cpu")
        with running([*SLM, "serve", "--ckpt", ckpt, "--device=cpu"], stderr=log) as server:
            asyncio.run(soak(server, model, count))
        log.seek(0)
        lines = log.read().decode().splitlines()
        assert server.process.returncode == 0 and len(lines) == 1, lines[:20]


if __name__ == "__main__":
    main(int(sys.argv[1]))
