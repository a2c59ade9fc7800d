"""A real server on a thread of the test's own process, and a model that says what it is told to."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import openai

from slm_cli.api import Model
from slm_cli.serve.access import Access
from slm_cli.serve.server import bind, serving, url_of
from tests.decode.fakes import EOS, hashed

HELLO = [{"role": "user", "content": "Hello"}]


class Served:
    def __init__(self, model, url):
        self.model, self.url = model, url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0, timeout=60)

    def open(self, path, body=None, method=None, **headers):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, named)
        return connection

    def send(self, *args, **options):
        connection = self.open(*args, **options)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        is_json = response.getheader("content-type") == "application/json"
        return SimpleNamespace(
            status=response.status, headers=response.headers, text=text, json=is_json and json.loads(text)
        )


@contextmanager
def served(engine, access=None, max_queue=128, info=None, **options):
    model = Model(engine, info)
    with bind("127.0.0.1", 0, has_key=False) as listener:
        own = Served(model, url_of(listener))
        with serving(model, "demo", access or Access(), max_queue, **options) as server, own.client:
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            try:
                yield own
            finally:
                server.should_exit = True
                thread.join()


def parrot(tokens):
    """Logits for bytes that reply with whatever the conversation last put between « and »."""
    text = bytes(token for token in tokens if token < EOS)
    before, header, written = text.rpartition(b"### Assistant:\n")
    if not header or "«".encode() not in before:
        return hashed(tokens)
    script = before.rpartition("«".encode())[2].partition("»".encode())[0]
    row = np.zeros(257, np.float32)
    row[script[len(written)] if len(written) < len(script) else EOS] = 100
    return row


def saying(text):
    return [{"role": "user", "content": f"«{text}»"}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
