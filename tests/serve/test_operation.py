"""Who is let in, clients that leave, a full queue, failures, and the command itself."""

import json
import logging
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import openai
import pytest

from slm_cli.checkpoint.native import save_native
from slm_cli.serve.access import Access
from slm_cli.text.vocabularies import load_tokenizer
from tests.decode.fakes import fake_engine, hashed
from tests.models import random_weights, small_config
from tests.serve.servers import Served, served, wait_until

SHORT = {"prompt": "a", "max_tokens": 2}
ENDLESS = {"prompt": "b", "max_tokens": 10**6}
PATH = "/v1/completions"


@pytest.fixture(scope="module")
def server():
    with served(fake_engine()) as running:
        yield running


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "site.example", "Origin": "http://site.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content_Encoding": "gzip"}, 415),
        ({"Content_Length": str(10**10)}, 413),
    ],
)
def test_headers_that_are_refused(server, headers, status):
    response = server.send(PATH, SHORT, **headers)
    assert response.status == status and "access-control-allow-origin" not in response.headers
    assert ("error" in response.json) == (status != 200)


def test_a_body_of_no_stated_length_is_capped(server):
    assert server.send(PATH, iter([b" " * (1 << 20)] * 9)).status == 413


def test_clients_that_stall_are_dropped_and_do_not_keep_the_server_from_stopping(monkeypatch):
    monkeypatch.setattr("slm_cli.serve.server._STALL_SECONDS", 0.3)
    engine = fake_engine(lambda tokens: hashed(tokens[-4:]), block_size=10**6)
    with ExitStack() as clients, served(engine) as server:
        half_a_body = clients.enter_context(closing(server.open(PATH, b"{", Content_Length="9"))).sock
        half_a_header = clients.enter_context(socket.create_connection(half_a_body.getpeername(), 60))
        half_a_header.sendall(b"POST /v1")
        assert half_a_body.recv(1) == half_a_header.recv(1) == b""
        unread = ENDLESS | {"stream": True, "logprobs": 20, "n": 32}
        clients.enter_context(closing(server.open(PATH, unread)))
        wait_until(lambda: engine.unfinished)
    assert not engine.unfinished


def test_the_page_is_whole_in_itself(server):
    page = server.send("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert page.headers["content-security-policy"].count("sha256") == 2
    assert not re.search(r"https?:|innerHTML|\bsrc=", page.text)


def test_a_key_guards_every_route_of_the_model_and_allowed_sites_get_cors():
    site = "https://app.example"
    with served(fake_engine(), Access("secret", ("box",), (site,))) as server:
        for path, body in [
            (PATH, SHORT),
            ("/v1/models", None),
            ("/tokenize", {"prompt": "a"}),
            ("/tokenizer_info", None),
        ]:
            keys = ["", "Bearer", "Bearer secrets", "Bearer sécret", "Bearer secret"]
            assert [server.send(path, body, Authorization=key).status for key in keys] == [401] * 4 + [200]
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert [server.send(path, Host="box:1").status for path in ("/", "/health")] == [200, 200]
        preflight = server.send(PATH, method="OPTIONS", Origin=site, Access_Control_Request_Method="POST")
        refusal = server.send(PATH, SHORT, Origin=site)
        assert (preflight.status, refusal.status) == (200, 401)
        assert refusal.headers["access-control-allow-origin"] == site


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_slot(stream):
    engine = fake_engine(block_size=10**6)
    engine.backend.max_slots = 1
    with served(engine, max_queue=1) as server:
        leaving = [server.open(PATH, ENDLESS | {"stream": stream}) for _ in range(2)]
        wait_until(lambda: engine.unfinished == 2)
        refusal = server.send(PATH, SHORT)
        assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
        assert server.send("/health").status == 200
        for connection in leaving:
            connection.close()
        wait_until(lambda: not engine.unfinished)
        assert len(server.send(PATH, SHORT | {"n": 5}).json["choices"]) == 5


def test_a_stream_goes_on_while_a_long_prompt_is_read():
    engine = fake_engine(lambda tokens: hashed(tokens[-4:]), block_size=10**6)
    with served(engine) as server, closing(server.open(PATH, ENDLESS | {"stream": True})):
        wait_until(lambda: engine.unfinished)
        assert server.send(PATH, {"prompt": "c" * 4000, "max_tokens": 1}).status == 200
    steps = [spans for spans in engine.backend.calls if any(len(span.tokens) > 1 for span in spans)]
    assert len(steps) >= 4000 / 64 and all(len(spans) == 2 for spans in steps)


def test_a_failure_ends_one_request_and_no_prompt_reaches_the_log(caplog):
    def logits(tokens):
        if tokens == list(b"private"):
            raise ValueError(bytes(tokens))
        return hashed(tokens) * (np.nan if tokens[0] == ord("n") and len(tokens) > 400 else 1)

    caplog.set_level(logging.DEBUG, "slm_cli")
    with served(fake_engine(logits, block_size=512), log_requests=True) as server:
        failed = server.send(f"{PATH}?private", {"prompt": "private"})
        assert failed.status == 500 and "private" not in failed.text
        assert server.send("/private").status == 404
        with pytest.raises(openai.APIError, match="NaN"):
            list(server.client.completions.create(model="any", prompt="n", max_tokens=450, stream=True))
        assert server.send(PATH, SHORT).status == 200
    logged = "\n".join(record.getMessage() for record in caplog.records if record.name.startswith("slm_cli"))
    assert "ValueError" in logged and f"{PATH} 200" in logged and "private" not in logged


def test_wrong_options_are_refused_before_a_model_is_loaded(slm, monkeypatch):
    monkeypatch.setenv("SLM_API_KEY", "")
    assert "needs a key" in slm("serve", "--ckpt=missing", "--host=0.0.0.0", status=1).err
    assert "cannot be empty" in slm("serve", "--ckpt=missing", "--api-key= ", status=2).err
    assert "one site" in slm("serve", "--ckpt=missing", "--allow-origin=*", status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in slm("serve", "--ckpt=missing", "--port", taken.getsockname()[1], status=1).err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_finishes_what_is_running(tmp_path, monkeypatch):
    config, ckpt = small_config("smolgpt", block_size=2048), tmp_path / "m.safetensors"
    save_native(ckpt, config, random_weights(config), load_tokenizer("bytes"))
    monkeypatch.setenv("SLM_API_KEY", "secret")
    command = [sys.executable, "-m", "slm_cli", "serve", "--ckpt", ckpt, "--port=0", "--device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"http://127.0.0.1:\d+", line) for line in process.stderr)))[0]
            server = Served(None, url)
            assert server.send("/v1/models").status == 401
            body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
            body["stream_options"] = {"include_usage": True}
            connection = server.open(PATH, body, Authorization="Bearer secret")
            response = connection.getresponse()
            process.send_signal(signal.SIGTERM)
            *_, usage, done = response.read().decode().removesuffix("\n\n").split("\n\n")
            assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == 2000
            assert (done, process.wait(60), process.stderr.read()) == ("data: [DONE]", 0, "")
        finally:
            process.kill()
