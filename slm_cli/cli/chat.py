"""slm chat."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slm_cli.cli import decoding as shared
from slm_cli.cli.options import Encoding, Json
from slm_cli.cli.output import notice
from slm_cli.decode.settings import Sampling, SamplingOptions
from slm_cli.errors import SlmError, UsageError

if TYPE_CHECKING:
    from slm_cli.decode.chat import Conversation
    from slm_cli.decode.request import Completion

commands = typer.Typer()

Show = Callable[[Iterable["str | Completion"]], None]
_HELP = "/reset starts over. Ctrl-C stops a reply. /exit or Ctrl-D leaves."


@commands.command(epilog='Example: slm chat --ckpt HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."')
@shared.with_options(
    load=shared.model_options,
    variables=shared.template_options,
    constraint=shared.constraint_options,
    options=partial(shared.sampling_options, max_new_tokens=512),
)
def chat(
    *,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, then exit.")] = None,
    prompts_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help='Answer each row of JSONL with "messages" or "prompt", as a batch.'
        ),
    ] = None,
    encoding: Encoding = "utf-8",
    load: shared.Loader,
    compile: shared.Compile = False,
    variables: dict[str, Any],
    constraint: SamplingOptions,
    options: SamplingOptions,
    json: Json = False,
) -> None:
    """Talk to a model, or answer a file of messages."""
    from slm_cli.decode.chat import Conversation, reply_prompts
    from slm_cli.decode.prompts import read_chats

    if prompts_file is not None and prompt is not None:
        raise UsageError("Give --prompt or --prompts-file, not both.")
    if prompts_file is None and prompt is None and sys.stdin is None:
        raise UsageError("Standard input is closed, so there is nothing to answer. Give --prompt.")
    rows = [] if prompts_file is None else read_chats(prompts_file, encoding, system, variables)
    texts = ["".join(row.chat.texts()) for row in rows] if prompt is None else [(system or "") + prompt]
    engine, sampling = shared.load_to_generate(load, compile, texts or None, options | constraint)
    if not engine.tokenizer.chat_template:
        notice("This model has no chat template. Unless it was tuned on conversations, expect poor replies.")

    def show(events: Iterable["str | Completion"]) -> None:
        events = shared.report_cuts(events, sampling)
        if json or sampling.logprobs:
            shared.print_completions(events)
        else:
            _print_replies(events, sampling, rule="---\n" if rows else "")

    if rows:
        show(
            engine.stream(reply_prompts(engine, [(row.place, row.chat) for row in rows], sampling), sampling)
        )
    else:
        opening = [] if system is None else [{"role": "system", "content": system}]
        _converse(Conversation(engine, opening, chat_template_kwargs=variables), prompt, sampling, show)


def _converse(conversation: "Conversation", prompt: str | None, sampling: Sampling, show: Show) -> None:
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


def _print_replies(events: Iterable["str | Completion"], sampling: Sampling, rule: str) -> None:
    opening = ""
    for event in events:
        shared.write(opening + (event if isinstance(event, str) else "\n"))
        opening = "" if isinstance(event, str) else rule
        if not isinstance(event, str) and event.finish_reason == "length" and not sampling.is_constrained:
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
