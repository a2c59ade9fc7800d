"""The routes."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any, TypeVar

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from slm_cli.api import Model
from slm_cli.decode.request import Event
from slm_cli.errors import SlmError, UsageError
from slm_cli.serve.access import Access
from slm_cli.serve.jobs import Choice, chat_choices, completion_choices
from slm_cli.serve.protocol import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
    blaming,
    parse_request,
)
from slm_cli.serve.responses import ChatResponder, CompletionResponder, Json, Responder
from slm_cli.serve.transport import Boundary, json_response, read_body, send_event_stream, while_connected
from slm_cli.serve.worker import Job, Worker
from slm_cli.text.chat import any_of
from slm_cli.text.stream import decode_spelt
from slm_cli.text.tokenizer import Tokenizer

T = TypeVar("T")

_PREPARING_THREADS = 4  # so that one slow schema or template does not hold up other requests


def create_app(model: Model, name: str, worker: Worker, access: Access) -> ASGIApp:
    api = _Api(model, name, worker)
    routes = [
        Route("/", _page),
        Route("/health", _health),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.any_model),
        Route("/v1/completions", api.completions, methods=["POST"]),
        Route("/v1/chat/completions", api.chat_completions, methods=["POST"]),
        # With these three, lm-evaluation-harness needs no tokenizer of its own.
        Route("/tokenizer_info", api.tokenizer_info),
        Route("/tokenize", api.tokenize, methods=["POST"]),
        Route("/detokenize", api.detokenize, methods=["POST"]),
    ]
    router = Router(routes, redirect_slashes=False)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = router  # Starlette then raises its 404 and 405, which so get OpenAI's shape
        await router(scope, receive, send)

    # A browser's preflight carries no key, so CORS comes between the two checks.
    app: ASGIApp = Boundary(route, lambda request: access.check_key(request.scope["path"], request.headers))
    if access.origins:
        app = CORSMiddleware(app, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return Boundary(app, lambda request: access.check_site(request.headers))


async def _health(request: Request) -> Response:
    return json_response({"status": "ok"})


async def _page(request: Request) -> Response:
    """Its policy lets only its own script and style run, and lets it reach only this server."""
    page = files(__package__).joinpath("page.html").read_text("utf-8")
    policy = (
        "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    )
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})


class _Api:
    def __init__(self, model: Model, name: str, worker: Worker) -> None:
        self._model, self._name, self._worker = model, name, worker
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "slm-prepare")
        self._description = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "slm",
            "max_model_len": model.engine.context,
            "has_chat_template": bool(model.tokenizer.chat_template),
        }

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._description]})

    async def any_model(self, request: Request) -> Response:
        return json_response(self._description)

    async def tokenizer_info(self, request: Request) -> Response:
        tokenizer = self._model.tokenizer
        tokens = {name: token or None for name, token in tokenizer.template_tokens.items()}
        return json_response(tokens | {"chat_template": tokenizer.chat_template})

    async def tokenize(self, request: Request) -> Response:
        asked, tokenizer = parse_request(await read_body(request), TokenizeRequest), self._model.tokenizer
        ids = await self._in_thread(_encode_with_controls, tokenizer, asked.prompt)
        ids = [*tokenizer.document_start, *ids] if asked.add_special_tokens else ids
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": self._model.engine.context})

    async def detokenize(self, request: Request) -> Response:
        ids = parse_request(await read_body(request), DetokenizeRequest).tokens
        with blaming("tokens"):
            self._model.engine.check_ids(ids)
        return json_response(
            {"prompt": await self._in_thread(_decode_with_controls, self._model.tokenizer, ids)}
        )

    async def completions(self, request: Request) -> ASGIApp:
        asked = parse_request(await read_body(request), CompletionRequest)
        return self._generation(asked, completion_choices, CompletionResponder)

    async def chat_completions(self, request: Request) -> ASGIApp:
        asked = parse_request(await read_body(request), ChatRequest)
        return self._generation(asked, chat_choices, ChatResponder)

    def _generation(
        self, asked: GenerationRequest, prepare: Callable[[Model, Any], list[Choice]], kind: type[Responder]
    ) -> ASGIApp:
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self._worker.admitted(asked.completions):
                job = Job(await self._in_thread(prepare, self._model, asked), asked.stream)
                responder = kind(asked, job.choices, self._model.tokenizer, self._name)
                with self._worker.running(job):
                    if asked.stream:
                        return await send_event_stream(_chunks(job, responder), send)
                    events = [event async for burst in job.bursts() for event in _checked(burst)]
                if job.choices[0].sampling.logprobs:  # these can run to megabytes
                    whole = await self._in_thread(responder.whole, events)
                else:
                    whole = responder.whole(events)
            await json_response(whole)(scope, receive, send)

        return lambda scope, receive, send: while_connected(respond(scope, receive, send), receive)

    async def _in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


def _encode_with_controls(tokenizer: Tokenizer, text: str) -> list[int]:
    """Only here is a control token's name read as that token, since the caller is building a prompt."""
    ids: list[int] = []
    for index, part in enumerate(any_of(tokenizer.controls).split(text)):
        continued = bool(index) and not tokenizer.restarts_after_control
        ids += [tokenizer.controls[part]] if index % 2 else tokenizer.encode(part, continued=continued)
    return ids


def _decode_with_controls(tokenizer: Tokenizer, ids: list[int]) -> str:
    return decode_spelt(tokenizer, ids, {token: name for name, token in tokenizer.controls.items()})


async def _chunks(job: Job, responder: Responder) -> AsyncIterator[list[Json]]:
    async for burst in job.bursts():
        yield [chunk for index, event in _checked(burst) for chunk in responder.chunks(index, event)]
    yield responder.closing_chunks()


def _checked(burst: list[tuple[int, Event]]) -> list[tuple[int, Event]]:
    for _, event in burst:
        if isinstance(event.error, SlmError) and not isinstance(event.error, UsageError):  # the model's fault
            raise ApiError(str(event.error), 500)
        if event.error:
            raise event.error
    return burst
