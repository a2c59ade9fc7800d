"""The `slm` command: its table of subcommands, and how a failure ends the process."""

import errno
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from slm_cli import __version__
from slm_cli.cli import cache, chat, checkpoints, compare, data, evaluate, generate, serve, train
from slm_cli.cli.output import notice, show_notices
from slm_cli.cli.streams import flush_or_discard, prepare_streams
from slm_cli.errors import SlmError, UsageError, is_out_of_memory
from slm_cli.shell import quote


class _Commands(TyperGroup):
    """Refuses an option that takes one value and is given twice, where Typer would keep the last in silence.

    It also says where --ckpt was left out, since other commands do take a checkpoint as a bare argument.
    """

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[Any, Any, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:  # that is, not during shell completion
            # A trial parse, which leaves other mistakes for the real one to report.
            trial = typer.Context(command, parent=ctx, resilient_parsing=True)
            _, bare, given = command.make_parser(trial).parse_args(list(words))
            for option, count in Counter(given).items():
                if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                    raise UsageError(
                        f"{option.opts[0]} takes one value, but was given {count} times. Keep one."
                    )
            missing = {param.opts[0] for param in command.params if param not in given}
            if bare and "--ckpt" in missing and not bare[0].startswith("-") and "--help" not in words:
                raise UsageError(f"Name the model with --ckpt, as in: slm {name} --ckpt {quote(bare[0])}")
        return name, command, words


app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (train, compare, generate, chat, serve, evaluate, checkpoints, data, cache):
    app.add_typer(group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"slm {__version__}")
        raise typer.Exit


@app.callback(epilog="Example: slm train quickstart && slm generate --ckpt runs/quickstart")
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train small language models and generate from them."""


def main(args: list[str] | None = None) -> None:
    """Run one command. Always ends in SystemExit."""
    show_notices()
    status = _run(args)
    stdout_error = flush_or_discard(sys.stdout)
    if stdout_error and not status:
        status = _report_os_error(stdout_error)
    flush_or_discard(sys.stderr)
    sys.exit(status)


def _run(args: list[str] | None) -> int | str | None:
    """Return the exit status. Only a fault in slm itself ends in a traceback."""
    try:
        prepare_streams()
        # On Windows, Typer would otherwise expand %NAME%, $NAME and globs, even inside a prompt.
        return app(args, prog_name="slm", windows_expand_args=False)
    except SystemExit as stop:  # Typer turns a closed pipe into a failure
        return 0 if isinstance(stop.__context__, BrokenPipeError) else stop.code
    except SlmError as error:
        return _report(str(error), error.exit_status)
    except Exception as error:
        if isinstance(error, OSError) and not is_out_of_memory(error):
            return _report_os_error(error)
        if not is_out_of_memory(error):
            raise
    # Out here the traceback, and the memory that its frames hold, are gone.
    return _report(
        "Out of memory. Close other programs, raise the job's limit, or use a smaller model or input."
    )


def _report_os_error(error: OSError) -> int:
    if isinstance(error, BrokenPipeError):  # as in `slm generate | head -1`: the reader has all that it wants
        return 0
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        target = error.filename or "the output"
        return _report(f"Cannot write {target} ({error.strerror}). Free some space, or write elsewhere.")
    return _report(str(error))


def _report(message: str, status: int = 1) -> int:
    notice(f"Error: {message}", style="red")
    return status
