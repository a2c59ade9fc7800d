"""slm serve."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from slm_cli.cli import decoding as shared
from slm_cli.cli.help import Command
from slm_cli.cli.output import notice
from slm_cli.errors import UsageError

commands = typer.Typer()


@commands.command(cls=Command, epilog="Example: slm serve --ckpt HuggingFaceTB/SmolLM2-135M-Instruct")
@shared.with_options(load=shared.model_options)
def serve(
    *,
    load: shared.Loader,
    compile: shared.Compile = False,
    host: Annotated[
        str,
        typer.Option(
            "--host", metavar="ADDRESS", help="Where to listen. To serve other machines, set a key too."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port to listen on; 0 takes any free one.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="The key that clients must send. [default: $SLM_API_KEY]"),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also answer under this name, as behind a proxy. Repeatable."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Let pages of this site call the server. Repeatable."),
    ] = None,
    max_queue: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="How many completions may wait. More are refused with status 429."
        ),
    ] = 128,
    log_requests: Annotated[
        bool, typer.Option("--log-requests", help="Print each request's route, status and time.")
    ] = False,
) -> None:
    """Serve a model through OpenAI's API, with a chat page."""
    from slm_cli.cli.signals import handling_stops
    from slm_cli.serve.access import Access, is_loopback
    from slm_cli.serve.server import bind, serving, url_of

    key, origins = _key(api_key), tuple(map(_origin, allow_origin or ()))
    with bind(host, port, has_key=key is not None) as listener:
        names = tuple(map(_host_name, allow_host or ()))
        is_local = is_loopback(listener.getsockname()[0])
        access = Access(key, (host.lower(), *names) if is_local or names else None, origins)
        model = load.model(compile)
        shared.report_defaults(model, {})
        with serving(model, _model_name(load.ckpt), access, max_queue, log_requests) as server:

            def stop(number: int) -> None:
                """uvicorn has the signals while it runs, and raises them again here once it has finished."""
                if server.force_exit and number == signal.SIGINT:
                    raise KeyboardInterrupt
                server.should_exit = True

            with handling_stops(stop):
                url = url_of(listener)
                notice(
                    f"Serving {load.ckpt}. The chat page is {url} and the API is {url}/v1. Ctrl-C stops it."
                )
                server.run([listener])


def _key(given: str | None) -> str | None:
    key = os.environ.get("SLM_API_KEY") or None if given is None else given
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise UsageError(
            "The API key must be one word of ASCII letters, digits and signs, and cannot be empty."
        )
    return key


def _host_name(given: str) -> str:
    with suppress(ValueError):
        if (name := urlsplit(given if "//" in given else f"//{given}").hostname) and "*" not in name:
            return name
    raise UsageError(f"--allow-host takes one name, such as llm.example.org or [fd00::1], not {given}.")


def _origin(url: str) -> str:
    """As a browser writes it."""
    origin = url.lower().rstrip("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise UsageError(f"--allow-origin takes one site, such as http://localhost:3000, not {url}.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", lambda match: match[1] or match[2], origin)


def _model_name(ckpt: str) -> str:
    """A hub id, or the last part of a path, since clients have no business with the rest."""
    path = Path(ckpt).expanduser()
    return path.resolve().name if path.exists() else ckpt
