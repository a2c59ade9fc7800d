"""`slm train` and `slm init`."""

import gc
import logging
import signal
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slm_cli.cli.data import Exclude
from slm_cli.cli.help import Command
from slm_cli.cli.options import Base, Device, TokenizerName, parse_assignments
from slm_cli.cli.output import notice, printable, progress_bar, show_notices
from slm_cli.errors import SlmError, UsageError, suggest
from slm_cli.numbers import short_duration
from slm_cli.shell import quote

if TYPE_CHECKING:
    from slm_cli.recipe import Recipe
    from slm_cli.train.callback import Callback, TrainResult

commands = typer.Typer()


@commands.command(cls=Command, epilog="Example: slm train auto --data book.txt --minutes 5")
def train(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE",
            help="A shipped recipe (`slm init` lists them), a TOML file, or a run folder to resume.",
        ),
    ],
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SRC", help="What to train on: a file, folder, glob or hf:NAME. Repeat it to mix several."
        ),
    ] = None,
    exclude: Exclude = None,
    minutes: Annotated[
        str | None,
        typer.Option(metavar="M", help="The budget in minutes, for the whole command."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where to keep the run. [default: runs/RECIPE]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="SECTION.KEY=VALUE",
            help="Change a setting of the recipe, as in train.steps=500. Repeatable.",
        ),
    ] = None,
    init_from: Annotated[
        str | None,
        typer.Option(metavar="CKPT", help="Fine-tune this model: a run folder, a file or a hub id."),
    ] = None,
    base: Base = None,
    tokenizer: TokenizerName = None,
    text_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field or column that holds the text.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="The encoding of text files.")] = None,
    nproc: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="How many processes train, one for each GPU.")
    ] = 1,
    device: Device = "auto",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the settings, memory and time, and do not train.")
    ] = False,
) -> None:
    """Train or fine-tune a model, or resume a run.

    Ctrl-C saves the run and stops. To resume it, repeat the command or give its folder as RECIPE.
    """
    started = time.time()
    from slm_cli.cli.allocator import has_restarted, restart_if_large
    from slm_cli.train.recipe_file import open_recipe, option_assignments

    given = option_assignments(
        data=data or None,
        exclude=exclude or None,
        text_field=text_field,
        encoding=encoding,
        tokenizer=tokenizer,
        minutes=minutes,
        out=out,
        init_from=init_from,
        base=base,
    )
    if has_restarted():  # the recipe's notices have been shown. `_run` turns notices on again.
        show_notices(logging.ERROR)
    loaded = open_recipe(recipe, [*parse_assignments(settings), *given])
    if dry_run:
        _show_dry_run(loaded, device, nproc)
        return
    restart_if_large(loaded)
    if nproc > 1:
        from slm_cli.cli.launch import launch

        result, stop_signal = launch(partial(_run, loaded, device, started), nproc)
    else:
        result, stop_signal = _run(loaded, device, started)
    if _is_main():
        _show_result(loaded, result)
    if result.stopped:  # a rank that another rank stopped has had no signal of its own
        sys.exit(128 + (stop_signal or signal.SIGTERM))


@commands.command(cls=Command, epilog="Example: slm init tiny && slm train tiny.toml --data book.txt")
def init(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="The recipe to copy. Leave it out to list them.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write. [default: NAME.toml]")
    ] = None,
) -> None:
    """List the shipped recipes, or copy one to edit."""
    from slm_cli.files import atomic, user_path
    from slm_cli.recipe import shipped_recipes

    texts = {name: path.read_text(encoding="utf-8") for name, path in shipped_recipes().items()}
    if name is None:
        for name, text in texts.items():
            print(f"{name:<11}{text.splitlines()[0].removeprefix('#')}")
        return
    name = name.removesuffix(".toml")
    if name not in texts:
        raise UsageError(f"No shipped recipe is called {name}. {suggest(name, texts)}")
    path = user_path(out or f"{name}.toml")
    if path.exists():
        raise SlmError(f"{path} exists. Name another file with --out.")
    with atomic(path) as draft:
        draft.write_text(texts[name], encoding="utf-8")
    notice(f"Wrote {path}. Edit it, then run: slm train {quote(path)}")


def _is_main() -> bool:
    from slm_cli.train.ranks import read_ranks

    return read_ranks().rank == 0


def _run(recipe: "Recipe", device: str, started: float) -> tuple["TrainResult", int]:
    """The result, and the number of the signal that asked this process to stop, or 0."""
    gc.disable()  # the collector would walk torch's objects again and again while they load, and at exit
    from slm_cli.cli.allocator import keep_freed_memory
    from slm_cli.cli.dashboard import Dashboard
    from slm_cli.cli.signals import StopOnSignal
    from slm_cli.train.run import train

    gc.freeze()
    gc.enable()
    keep_freed_memory()
    show_notices(logging.INFO if _is_main() else logging.ERROR)
    with ExitStack() as stack:
        signals = stack.enter_context(StopOnSignal())
        callbacks: list[Callback] = [signals]
        if _is_main():
            callbacks.append(stack.enter_context(Dashboard(signals.stop)))
        return train(recipe, device, callbacks, signals.stop, started), signals.first_signal


def _show_dry_run(recipe: "Recipe", device: str, ranks: int) -> None:
    from slm_cli.train.estimate import dry_run, warn_if_long
    from slm_cli.train.summary import describe

    with progress_bar() as progress:
        estimate = dry_run(recipe, device, ranks, progress)
    print(printable("\n".join(describe(estimate))))
    if estimate.seconds:
        print(f"{'Time':<10} about {short_duration(estimate.seconds)}")
    warn_if_long(estimate)


def _show_result(recipe: "Recipe", result: "TrainResult") -> None:
    from slm_cli.cli.dashboard import closing_curve
    from slm_cli.train.summary import describe_before_after, describe_ending

    if result.stopped or not result.trained:
        notice(describe_ending(result, recipe.out))
        return
    notice(f"\n{closing_curve(result)}\n")
    print(printable(result.sample or describe_before_after(result.before_after)), flush=True)
    notice(f"\n{describe_ending(result, recipe.out)}")
    notice(f"Next: slm {'chat' if result.is_chat else 'generate'} --ckpt {quote(recipe.out)}")
