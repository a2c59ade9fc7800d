"""slm chat."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slm_cli.cli import decoding as shared
from slm_cli.cli.chat_commands import ChatState, is_command, unescape
from slm_cli.cli.help import Command
from slm_cli.cli.options import Encoding, Json
from slm_cli.cli.output import notice, printable
from slm_cli.decode.settings import Sampling, SamplingOptions
from slm_cli.errors import SlmError, UsageError

if TYPE_CHECKING:
    from slm_cli.cli.wrapping import WordWrapper
    from slm_cli.decode.request import Completion

commands = typer.Typer()

Show = Callable[[Iterable["str | Completion"], Sampling], None]
_tell = partial(notice, style="dim", wrap=True)


@commands.command(cls=Command, epilog="Example: slm chat --ckpt HuggingFaceTB/SmolLM2-135M-Instruct")
@shared.with_options(
    load=shared.model_options,
    variables=shared.template_options,
    constraint=shared.constraint_options,
    options=partial(shared.sampling_options, max_new_tokens=512),
)
def chat(
    *,
    load: shared.Loader,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, then exit.")] = None,
    prompts_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help='Answer each row of JSONL with "messages" or "prompt", as a batch.'
        ),
    ] = None,
    encoding: Encoding = "utf-8",
    compile: shared.Compile = False,
    variables: dict[str, Any],
    constraint: SamplingOptions,
    options: SamplingOptions,
    json: Json = False,
) -> None:
    """Talk to a model, or answer a file of messages.

    In a conversation, /help lists the commands, such as /set temperature 0.
    """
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
        _tell(
            "This model has no chat template. Unless it was tuned on conversations, expect poor replies.",
            style=None,
        )

    def show(events: Iterable["str | Completion"], sampling: Sampling) -> None:
        events = shared.report_cuts(events, sampling)
        if json or sampling.logprobs:
            shared.print_completions(events)
        else:
            _print_replies(events, sampling, rule="---\n" if rows else "")

    if rows:
        prompts = reply_prompts(engine, [(row.place, row.chat) for row in rows], sampling)
        show(engine.stream(prompts, sampling), sampling)
        return
    opening = [] if system is None else [{"role": "system", "content": system}]
    state = ChatState(Conversation(engine, opening, chat_template_kwargs=variables), sampling)
    if prompt is None:
        _converse(state, show)
    else:
        _answer(state, prompt, show)


def _converse(state: ChatState, show: Show) -> None:
    """Answer each line of the input, until it ends."""
    interactive = sys.stdin.isatty()
    for line in _typed() if interactive else _piped():
        if is_command(line):
            try:
                reply = state.run(line)
            except SlmError as error:
                _tell(str(error), style="red")
                continue
            if state.has_ended:
                return
            _tell(reply)
        elif line.strip():
            before = list(state.conversation.messages)
            try:
                _answer(state, unescape(line), show)
            except KeyboardInterrupt:
                if not interactive:
                    raise
                _tell("\nStopped.")
            except SlmError as error:  # one bad message should not cost the conversation
                if not interactive:
                    raise
                state.conversation.messages = before
                _tell(f"Error: {error}", style="red")


def _answer(state: ChatState, message: str, show: Show) -> None:
    state.conversation.add(message)
    with closing(state.conversation.reply(state.sampling)) as events:
        show(events, state.sampling)


def _print_replies(events: Iterable["str | Completion"], sampling: Sampling, rule: str) -> None:
    """`rule` goes between replies. Output that follows a schema or a regex is never wrapped."""
    wrapper = _terminal_wrapper() if sys.stdout.isatty() and not sampling.is_constrained else None

    def write(text: str) -> None:
        shared.write(wrapper.push(printable(text)) if wrapper else text)

    opening = ""
    try:
        for event in events:
            if isinstance(event, str):
                write(opening + event)
                opening = ""
                continue
            write(opening + "\n")
            opening = rule
            if event.finish_reason == "length" and not sampling.is_constrained:
                count = len(event.token_ids)
                _tell(f"The reply was cut at {count:,} tokens (--max-new-tokens).")
    finally:
        if wrapper:  # after Ctrl-C, the last word is still held back
            shared.write(wrapper.flush())


def _terminal_wrapper() -> "WordWrapper":
    from slm_cli.cli.wrapping import WordWrapper

    # The last column stays free, since some terminals start a new line as soon as it is written.
    return WordWrapper(lambda: max(2, shutil.get_terminal_size().columns - 1))


def _typed() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none, and its console edits lines itself
        import readline  # importing it gives input() editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    _tell("Type a message, or /help for the commands. Ctrl-D leaves.")
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # input() would put its prompt among the results
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except KeyboardInterrupt:  # discards the line, as in a shell
            _tell("\n/exit or Ctrl-D leaves.")
        except EOFError:
            _tell("")
            return


def _piped() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise SlmError(f"Line {number} of the input is not UTF-8. Convert it, as with iconv.") from None
