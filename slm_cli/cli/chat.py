"""slm chat."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from slm_cli.cli import decoding as shared
from slm_cli.cli.options import Json
from slm_cli.cli.output import notice
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError, UsageError

if TYPE_CHECKING:
    from slm_cli.decode.request import Completion

commands = typer.Typer()

_HELP = "/reset starts over. Ctrl-C stops a reply. /exit or Ctrl-D leaves."


@commands.command(epilog='Example: slm chat --ckpt HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."')
@shared.with_options(load=shared.model_options, sampling=partial(shared.sampling_options, max_new_tokens=512))
def chat(
    *,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, then exit.")] = None,
    load: shared.Loader,
    compile: shared.Compile = False,
    sampling: Sampling,
    json: Json = False,
) -> None:
    """Talk to a model. When input is piped, each line is a turn."""
    from slm_cli.decode.chat import Conversation
    from slm_cli.decode.choose import Workload

    if prompt is None and sys.stdin is None:
        raise UsageError("Standard input is closed, so there is nothing to answer. Give --prompt.")
    workload = None if prompt is None else Workload.of([(system or "") + prompt], sampling)
    engine = load.model(compile, workload).engine
    conversation = Conversation(engine, [] if system is None else [{"role": "system", "content": system}])
    if not engine.tokenizer.chat_template:
        notice("This model has no chat template. Unless it was tuned on conversations, expect poor replies.")
    show = shared.print_completions if json or sampling.logprobs else _print_reply
    interactive = prompt is None and sys.stdin.isatty()
    for text in [prompt] if prompt is not None else _typed() if interactive else _piped():
        command = text.strip() if prompt is None else None
        if command in ("/exit", "/quit"):
            break
        if command == "/reset":
            conversation.reset()
            notice("Starting over.", style="dim")
        elif command == "/help":
            notice(_HELP, style="dim")
        elif command != "":
            before = list(conversation.messages)
            conversation.add(text)
            try:
                with closing(conversation.reply(sampling)) as events:
                    show(events)
            except KeyboardInterrupt:
                if not interactive:
                    raise
                notice("\nStopped.", style="dim")
            except SlmError as error:  # one bad message should not cost the conversation
                if not interactive:
                    raise
                conversation.messages = before
                notice(f"Error: {error}", style="red")


def _print_reply(events: Iterable["str | Completion"]) -> None:
    for event in events:
        shared.write(event if isinstance(event, str) else "\n")
        if not isinstance(event, str) and event.finish_reason == "length":
            notice(f"The reply was cut at {len(event.token_ids):,} tokens (--max-new-tokens).", style="dim")


def _typed() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none, and its console edits lines itself
        import readline  # importing it gives input() editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    notice(_HELP, style="dim")
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # input() would put its prompt among the results
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except KeyboardInterrupt:  # discards the line, as in a shell
            notice("\n/exit or Ctrl-D leaves.", style="dim")
        except EOFError:
            notice("")
            return


def _piped() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise SlmError(f"Line {number} of the input is not UTF-8. Convert it, as with iconv.") from None
