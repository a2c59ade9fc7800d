"""`slm compare`."""

from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from slm_cli.cli.help import Command
from slm_cli.cli.options import Json
from slm_cli.cli.output import notice, print_columns, print_json
from slm_cli.errors import UsageError
from slm_cli.files import user_path
from slm_cli.numbers import short_count, short_duration
from slm_cli.settings import short_value

if TYPE_CHECKING:
    from slm_cli.train.experiments import Group
    from slm_cli.train.history import RunHistory

commands = typer.Typer()

_MOST_SETTING_COLUMNS = 4  # more get a table of their own


@commands.command(cls=Command, epilog="Example: slm compare runs/* --plot losses.png")
def compare(
    names: Annotated[
        list[str], typer.Argument(metavar="RUN", help="Run folders, or a folder that holds them.")
    ],
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also draw the curves, as .png, .svg or .pdf. Needs matplotlib."),
    ] = None,
    x_axis: Annotated[
        Literal["tokens", "steps", "time"] | None,
        typer.Option(
            "--x-axis",
            metavar="UNIT",
            help="What --plot draws the loss against: tokens, steps or time. [default: tokens]",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare runs in a table or a figure.

    It shows each run's best held-out loss, bits per byte, tokens and time, and the settings that differ.
    """
    from slm_cli.train.experiments import cautions, comparable_groups, differing_settings, find_runs

    if x_axis and not plot:
        raise UsageError("--x-axis applies only to a figure. Add --plot FILE.")
    runs = find_runs(names)
    settings, groups = differing_settings(runs), comparable_groups(runs)
    if plot:
        from slm_cli.train.figure import write_figure

        write_figure(user_path(plot), groups, x_axis or "tokens")
    if as_json:
        print_json([_as_json(run, settings, groups) for run in runs])
    else:
        _print_tables(runs, settings, groups)
    for caution in cautions(groups):
        notice(caution, style="yellow")
    if plot:
        notice(f"Wrote {plot}.")


def _as_json(run: "RunHistory", settings: Sequence[str], groups: Sequence["Group"]) -> dict[str, Any]:
    return {
        "run": str(run.path),
        "best_val_loss": run.best_val_loss,
        "bits_per_byte": run.bits_per_byte,
        "best_step": run.best_step,
        "step": run.step,
        "steps": run.steps,
        "tokens": run.tokens,
        "seconds": run.seconds,
        "is_held_out": run.is_held_out,
        "data": _letter(run, groups),
        "settings": {name: run.settings.get(name) for name in settings},
    }


def _print_tables(runs: Sequence["RunHistory"], settings: Sequence[str], groups: Sequence["Group"]) -> None:
    best = [group.best for group in groups]
    columns = {
        "run": [str(run.path) for run in runs],
        "data": [_letter(run, groups) or "-" for run in runs],
        "loss": [_four_places(run.best_val_loss) for run in runs],
        "bits/byte": [_four_places(run.bits_per_byte) for run in runs],
        "tokens": [short_count(run.tokens) for run in runs],
        "time": [short_duration(run.seconds) for run in runs],
    }
    if len(groups) < 2:
        del columns["data"]
    numeric = range(len(columns) - 4, len(columns))
    by_setting = {name: [_setting(run, name) for run in runs] for name in settings}
    fits = len(settings) <= _MOST_SETTING_COLUMNS
    columns |= by_setting if fits else {}
    columns[""] = [_remarks(run, is_best=run in best) for run in runs]
    print_columns([list(columns), *zip(*columns.values(), strict=True)], right=numeric)
    if not fits:
        print()
        print_columns([["setting", *columns["run"]], *([name, *row] for name, row in by_setting.items())])


def _letter(run: "RunHistory", groups: Sequence["Group"]) -> str | None:
    """A, B, ... Z, A2, B2, ... for each body of data that was validated on."""
    for index, group in enumerate(groups):
        if run in group.runs:
            lap, letter = divmod(index, len(ascii_uppercase))
            return ascii_uppercase[letter] + (str(lap + 1) if lap else "")
    return None


def _four_places(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _setting(run: "RunHistory", name: str) -> str:
    return short_value(run.settings.get(name, "-")) if run.knows(name) else "?"


def _remarks(run: "RunHistory", is_best: bool) -> str:
    progress = f"unfinished, at step {run.step:,}" + (f" of {run.steps:,}" if run.steps else "")
    return "; ".join(filter(None, ["best" if is_best else "", "" if run.is_finished else progress]))
