"""A server as a process of its own, and a client light enough to share its cores."""

import asyncio
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator[Server]:
    """`command` gets `--port`, and must answer /health once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)], **options) as process:
        server = Server(process, port)
        try:
            while not _is_healthy(server):
                if process.poll() is not None:
                    raise RuntimeError(f"{command} exited {process.returncode}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def _is_healthy(server: Server) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{server.url}/health", timeout=300):
        return True
    return False


def http_request(path: str, body: dict[str, Any] | bytes) -> bytes:
    """HTTP/1.0, so that a response simply ends with its connection."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nConnection: close\r\n"
    )
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


async def open_request(port: int, request: bytes) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
    writer.write(request)
    return reader, writer
