"""The `slm` command: its table of subcommands, and how a failure ends the process."""

import io
import os
import sys
from typing import Annotated

import typer

from slm_cli import __version__
from slm_cli.cli import chat, checkpoints, data, evaluate, generate, train
from slm_cli.cli.output import notice, show_notices
from slm_cli.errors import SlmError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (train, generate, chat, evaluate, checkpoints, data):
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can write what a legacy code page lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(args, prog_name="slm")
        except SystemExit as stop:  # Typer turns a closed pipe into a failure
            raise stop.__context__ if isinstance(stop.__context__, BrokenPipeError) else stop from None
        finally:
            sys.stdout.flush()
    except SlmError as error:
        notice(f"Error: {error}", style="red")
        sys.exit(error.exit_status)
    except BrokenPipeError:  # as in `slm generate | head -1`; Python flushes stdout again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)
    except OSError as error:
        notice(f"Error: {error}", style="red")
        sys.exit(1)
