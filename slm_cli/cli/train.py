"""`slm train` and `slm init`."""

import gc
import logging
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slm_cli.cli.options import Device, TokenizerName, parse_assignments
from slm_cli.cli.output import notice, printable, progress_bar, show_notices
from slm_cli.errors import SlmError, UsageError, suggest
from slm_cli.numbers import short_duration

if TYPE_CHECKING:
    from slm_cli.recipe import Recipe
    from slm_cli.train.watcher import Outcome

commands = typer.Typer()

_LARGE_MODEL = 10_000_000  # parameters, without the embedding


@commands.command(epilog="Example: slm train tiny --data book.txt --set train.steps=2000")
def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a name from `slm init`.")],
    data: Annotated[
        str | None, typer.Option(metavar="SRC", help="The text: a file, folder, glob or hf:NAME[:CONFIG].")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run folder. [default: runs/RECIPE]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Change a setting. Repeatable."),
    ] = None,
    init_from: Annotated[str | None, typer.Option(metavar="CKPT", help="Fine-tune this model.")] = None,
    tokenizer: TokenizerName = None,
    text_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field that holds the text.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="The encoding of text files.")] = None,
    nproc: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Processes, one for each GPU.")] = 1,
    device: Device = "auto",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what the run needs, and stop.")] = False,
) -> None:
    """Train a model from a recipe. The same command resumes it."""
    from slm_cli.recipe import load_recipe

    shortcuts = [
        ("data", "source", data),
        ("data", "text_field", text_field),
        ("data", "encoding", encoding),
        ("tokenizer", "path", tokenizer),
        ("train", "out", out),
        ("train", "init_from", init_from),
    ]
    given = [(section, key, value) for section, key, value in shortcuts if value is not None]
    if any(not value for _, _, value in given):  # as an unset shell variable gives
        raise UsageError("An option was given an empty value.")
    loaded = load_recipe(recipe, parse_assignments(settings) + given)
    if dry_run:
        _show_dry_run(loaded, device, nproc)
        return
    _restart_if_large(loaded)
    if nproc > 1:
        from slm_cli.train.launch import launch

        _show_outcome(loaded, launch(partial(_run, loaded, device), nproc))
    else:
        _show_outcome(loaded, _run(loaded, device))


@commands.command(epilog="Example: slm init tiny && slm train tiny.toml --data book.txt")
def init(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Leave it out to list the recipes.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write. [default: NAME.toml]")
    ] = None,
) -> None:
    """Write out a shipped recipe for editing."""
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
    notice(f"Wrote {path}. Edit it, then run: slm train {path}")


def _restart_if_large(recipe: "Recipe") -> None:
    """Become the same command under `LEAN_MALLOC`, unless the model is too small to repay the moment."""
    from slm_cli.arch.tensors import count_parameters
    from slm_cli.machine import LEAN_MALLOC

    if sys.platform != "linux" or sys.argv[1:2] != ["train"] or LEAN_MALLOC.keys() & os.environ.keys():
        return
    if recipe.train.init_from or count_parameters(recipe.model_config(vocab_size=1)) > _LARGE_MODEL:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | LEAN_MALLOC)


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _run(recipe: "Recipe", device: str) -> "Outcome":
    gc.disable()  # the collector would walk torch's objects again and again while they load, and at exit
    from slm_cli.cli.dashboard import Dashboard
    from slm_cli.train.run import train

    gc.freeze()
    gc.enable()
    show_notices(logging.INFO if _is_main() else logging.ERROR)
    if not _is_main():
        return train(recipe, device)
    with Dashboard() as dashboard:
        return train(recipe, device, dashboard)


def _show_dry_run(recipe: "Recipe", device: str, ranks: int) -> None:
    from slm_cli.cli.dashboard import describe
    from slm_cli.train.outline import dry_run, warn_if_long

    with progress_bar() as progress:
        outline = dry_run(recipe, device, ranks, progress)
    print(printable("\n".join(describe(outline))))
    if outline.seconds:
        print(f"{'Time':<10} about {short_duration(outline.seconds)}")
    warn_if_long(outline)


def _show_outcome(recipe: "Recipe", outcome: "Outcome") -> None:
    import shlex

    from slm_cli.cli.dashboard import loss_curve

    if _is_main():
        folder = shlex.quote(str(recipe.out))
        if outcome.signal:
            notice(
                f"Stopped, and saved step {outcome.step:,} of {outcome.steps:,}. The same command goes on."
            )
        elif not outcome.trained:
            notice(f"{recipe.out} is already finished, at step {outcome.step:,}. A larger budget extends it.")
        else:
            losses = [(row["val_loss"], row["step"]) for row in outcome.rows if "val_loss" in row]
            loss, step = min(entry for entry in losses if entry[1])
            notice(f"\n{loss_curve(outcome.rows)}\n")
            print(printable(outcome.sample or ""), flush=True)
            notice(
                f"\nTrained in {short_duration(outcome.rows[-1]['seconds'])}. "
                f"Best held-out loss: {loss:.4f}, at step {step:,}."
            )
            if losses[0][0] < loss:
                notice(
                    "That is no better than before training. Try a lower train.lr, or more text.", "yellow"
                )
            notice(f"Next: slm {'chat' if outcome.is_chat else 'generate'} --ckpt {folder}")
    if outcome.signal:
        sys.exit(128 + outcome.signal)
