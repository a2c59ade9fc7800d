"""The socket, and uvicorn on it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from slm_cli.api import Model
from slm_cli.errors import SlmError
from slm_cli.serve.access import Access, is_loopback
from slm_cli.serve.app import create_app
from slm_cli.serve.transport import logged
from slm_cli.serve.worker import Worker
from slm_cli.text.chat import Chat

_BACKLOG = 2048
_STALL_SECONDS = 30


class _Connection(H11Protocol):
    """Drops a client that the server has been waiting for too long, to send a request or to read an answer.

    uvicorn would wait for ever, so that a stuck client could keep its place, and the server from stopping.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._active_at, self._unsent = self.loop.time(), 0
        self._watch()

    def data_received(self, data: bytes) -> None:
        self._active_at = self.loop.time()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        self._timer = self.loop.call_later(_STALL_SECONDS / 10, self._watch)
        unsent = self.transport.get_write_buffer_size()
        is_working = self.cycle is not None and not (self.cycle.more_body or self.cycle.response_complete)
        if unsent != self._unsent or (is_working and not unsent):
            self._active_at, self._unsent = self.loop.time(), unsent
        elif self.loop.time() - self._active_at > _STALL_SECONDS:
            self.transport.abort()


def bind(host: str, port: int, *, has_key: bool) -> socket.socket:
    """Take the port, before a model is loaded for nothing. Connections wait until the server runs."""
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, proto=socket.IPPROTO_TCP)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)  # IPv4 first
        if not (has_key or is_loopback(str(address[0]))):
            raise SlmError(
                f"Other machines could reach --host {host}, so the server needs a key. "
                "Set SLM_API_KEY, or give --api-key."
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise SlmError(
            f"Cannot listen on {host}, port {port} ({cause}). Give another --port or --host."
        ) from None
    # Connections inherit this. Without it, each event of a stream can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(
    model: Model, name: str, access: Access, max_queue: int, log_requests: bool = False
) -> Iterator[uvicorn.Server]:
    """A server that is ready to `run` on a socket. It finishes its requests once `should_exit` is set."""
    _warm_up(model)
    worker = Worker(model.engine, max_queue)
    app = create_app(model, name, worker, access)
    config = uvicorn.Config(
        logged(app) if log_requests else app,
        interface="asgi3",
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",  # its own lines quote what clients sent
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_STALL_SECONDS,
    )
    worker.start()
    try:
        yield uvicorn.Server(config)
    finally:
        worker.stop()


def _warm_up(model: Model) -> None:
    """So that the first request waits for no import, page fault or template."""
    model.generate("", max_new_tokens=2, temperature=0)
    with suppress(SlmError):  # a model that cannot chat still continues text
        model.engine.template.prompt_ids(Chat([{"role": "user", "content": "Hello"}]))
