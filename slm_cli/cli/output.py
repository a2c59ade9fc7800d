"""What every command shares in rendering: results to stdout, notices and progress to stderr."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from slm_cli.progress import Progress, progress_lines

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a terminal shows it and does not obey it."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@cache
def console(stderr: bool = True) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def notice(message: str, style: str | None = None, wrap: bool = False) -> None:
    """With `wrap`, a terminal gets lines that break at words. Without it, a path or command can be copied."""
    with suppress(OSError):  # a closed terminal or pipe must not cost a run its save
        if sys.stderr.isatty():
            console().print(printable(message), style=style, soft_wrap=not wrap)
        else:
            print(printable(message), file=sys.stderr, flush=True)


def show_notices(level: int = logging.INFO) -> None:
    """Show what the library logs."""
    logger = logging.getLogger("slm_cli")
    logger.handlers, logger.propagate = [_NoticeHandler()], False
    logger.setLevel(level)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def print_table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), right: Sequence[int] = ()) -> None:
    """Plain columns on stdout. `right` lists the columns to align right."""
    from rich.table import Table

    table = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    for index, column in enumerate(table.columns):
        column.overflow, column.justify = "fold", "right" if index in right else "left"
    with console(stderr=False).capture() as drawn:
        console(stderr=False).print(table)
    print(*map(str.rstrip, drawn.get().splitlines()), sep="\n", flush=True)  # rich pads the last column too


def print_columns(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Like `print_table`, but a row stays on one line however wide it is, so that it can be searched for."""
    from rich.cells import cell_len

    cells = [list(map(printable, row)) for row in rows]
    widths = [min(80, max(map(cell_len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [gaps[at] + cell if at in right else cell + gaps[at] for at, cell in enumerate(row)]
        print("  ".join(padded).rstrip(), flush=True)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar for each task on a terminal; a plain line every few seconds otherwise."""
    if not sys.stderr.isatty():
        yield progress_lines(notice)
        return
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
    )
    tasks: dict[str, bars.TaskID] = {}
    with bars.Progress(*columns, console=console(), transient=True, redirect_stdout=False) as display:

        def update(task: str, done: int, total: int | None) -> None:
            if task not in tasks:
                tasks[task] = display.add_task(printable(task), total=total)
            display.update(tasks[task], completed=done, total=total)

        yield update
