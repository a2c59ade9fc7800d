"""HTTP itself: bounded bodies, JSON and event streams, clients that leave, and errors in OpenAI's shape."""

import asyncio
import logging
import time
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slm_cli.errors import SlmError, is_out_of_memory
from slm_cli.serve.protocol import ApiError

log = logging.getLogger(__name__)
request_log = logging.getLogger("slm_cli.requests")

MAX_BODY_BYTES = 8 << 20
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
}


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(
            f"{error.detail}. The API is under /v1, as in POST /v1/chat/completions.", error.status_code
        )
    if isinstance(error, SlmError):
        return ApiError(str(error))
    if isinstance(error, RecursionError):
        return ApiError("The request is nested too deeply.")
    if is_out_of_memory(error):
        return ApiError("The server ran out of memory. Try again, or send less at once.", 503)
    # The exception's own message might quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error(f"A request failed with {type(error).__name__}:\n{frames}")
    return ApiError("The server failed on this request. Its log has the details.", 500)


class Boundary:
    """Middleware that runs a check first, and turns any failure into an error response."""

    def __init__(self, app: ASGIApp, check: Callable[[Request], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            self._check(Request(scope))
            await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error)
            if not has_started:
                headers = (
                    error.headers if isinstance(error, HTTPException) else _ERROR_HEADERS.get(failure.status)
                )
                await json_response(failure.body(), failure.status, headers)(scope, receive, send)


def logged(app: ASGIApp) -> ASGIApp:
    """A line for each request. It names the route that matched, and nothing that the client wrote."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), "left"

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        await app(scope, receive, send_and_note)
        route = scope["path"] if "endpoint" in scope and not scope["path_params"] else "-"
        request_log.info(f"{time.strftime('%X')} {route} {status} {time.perf_counter() - started:.2f} s")

    return run


async def read_body(request: Request) -> bytes:
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError("A compressed body is not supported. Send plain JSON.", 415)
    too_large = ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at once.", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for block in request.stream():
        body += block
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work` for a request whose body has been read, and cancel it if the client leaves."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = working, _ = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not working.cancelled():
        working.result()


async def send_event_stream(bursts: AsyncIterator[Iterable[object]], send: Send) -> None:
    """Server-sent events. The headers wait for the first burst, so that an early failure gets its status."""

    async def write(chunks: Iterable[object], ending: bytes = b"") -> None:
        data = b"".join(b"data: %s\n\n" % _encode_event(chunk) for chunk in chunks) + ending
        await send({"type": "http.response.body", "body": data, "more_body": not ending})

    first = await anext(bursts)
    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # so that nginx passes each event on at once
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await write(first)
    closing = []
    try:
        async for chunks in bursts:
            await write(chunks)
    except Exception as error:
        closing.append(as_api_error(error).body())
    await write(closing, b"data: [DONE]\n\n")


def _encode_event(chunk: object) -> bytes:
    """Some clients split lines as Python's `splitlines` does, at three characters that JSON leaves bare."""
    data = msgspec.json.encode(chunk)
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data
