"""slm generate."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slm_cli.cli import decoding as shared
from slm_cli.cli.help import Command
from slm_cli.cli.options import Encoding, Json
from slm_cli.cli.output import notice
from slm_cli.decode.settings import SamplingOptions
from slm_cli.errors import UsageError

if TYPE_CHECKING:
    from slm_cli.decode.request import Completion

commands = typer.Typer()


@commands.command(
    cls=Command, epilog='Example: slm generate --ckpt runs/quickstart --prompt "def " --top-p 0.9'
)
@shared.with_options(
    load=shared.model_options, constraint=shared.constraint_options, options=shared.sampling_options
)
def generate(
    *,
    load: shared.Loader,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to continue.")] = None,
    prompts_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='One prompt on each line, or rows with a "prompt", as a batch.'),
    ] = None,
    encoding: Encoding = "utf-8",
    compile: shared.Compile = False,
    constraint: SamplingOptions,
    options: SamplingOptions,
    json: Json = False,
) -> None:
    """Continue a prompt, or many at once."""
    prompts = [prompt or ""]
    if prompts_file is not None:
        if prompt is not None:
            raise UsageError("Give --prompt or --prompts-file, not both.")
        from slm_cli.decode.prompts import read_prompts

        prompts = read_prompts(prompts_file, encoding)
    engine, sampling = shared.load_to_generate(load, compile, prompts, options | constraint)
    events = shared.report_cuts(engine.stream(prompts, sampling), sampling)
    if json or sampling.logprobs:
        shared.print_completions(events)
    else:
        _print_text(events, (text for text in prompts for _ in range(sampling.num_samples)))


def _print_text(events: Iterable["str | Completion"], prompts: Iterable[str]) -> None:
    """Each prompt with its continuation as it arrives, and a rule between completions."""
    openings = (text if index == 0 else f"---\n{text}" for index, text in enumerate(prompts))
    started, tokens, is_open = time.perf_counter(), 0, False
    try:
        for event in events:
            opening = "" if is_open else next(openings)
            is_open = isinstance(event, str)
            if isinstance(event, str):
                shared.write(opening + event)
            else:
                shared.write(opening + "\n")
                tokens += len(event.token_ids)
    except KeyboardInterrupt:
        shared.write("\n")
        raise
    if sys.stderr.isatty():
        notice(f"{tokens:,} tokens, {tokens / (time.perf_counter() - started):,.0f} a second", style="dim")
