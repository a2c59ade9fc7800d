"""count-params, inspect-ckpt and convert."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from slm_cli.cli.data import count_option
from slm_cli.cli.help import Command
from slm_cli.cli.options import (
    CKPT_HELP,
    Base,
    Json,
    ModelSettings,
    TokenizerName,
    model_settings,
    parse_assignments,
)
from slm_cli.cli.output import notice, print_columns, print_json, print_table, printable
from slm_cli.errors import SlmError, suggest
from slm_cli.files import user_path
from slm_cli.numbers import short_bytes, short_count, short_duration
from slm_cli.settings import short_value
from slm_cli.shell import quote

if TYPE_CHECKING:
    from slm_cli.checkpoint.report import Report

commands = typer.Typer()

CkptArgument = Annotated[str, typer.Argument(metavar="CKPT", help=CKPT_HELP)]


@commands.command("count-params", cls=Command, epilog="Example: slm count-params smolgpt --max 100M")
def count_params(
    model: Annotated[
        str, typer.Argument(metavar="NAME|RECIPE|CKPT", help="A preset, a recipe or a checkpoint.")
    ],
    most: Annotated[
        str | None,
        typer.Option("--max", metavar="COUNT", help="Fail if the model has more parameters than this."),
    ] = None,
    base: Base = None,
    assignments: ModelSettings = None,
    as_json: Json = False,
) -> None:
    """Count a model's parameters, by component.

    A matrix that the embedding and the head share counts once.
    """
    limit = None if most is None else count_option("--max", most, least=0)
    components = _components(model, assignments, base)
    total = sum(components.values())
    if as_json:
        print_json({"total": total, "trainable": total, "components": components})
    else:
        rows = [*components.items(), ("total", total)]
        shares = [(name, f"{count:,}", f"{count / max(total, 1):.1%}") for name, count in rows]
        print_table(shares, ("component", "parameters", "share"), right=(1, 2))
    if limit is not None and total > limit:
        raise SlmError(f"{model} has {total:,} parameters, {total - limit:,} more than --max {most} allows.")


def _components(model: str, assignments: list[str] | None, base: str | None) -> dict[str, int]:
    from slm_cli.arch.tensors import parameters_by_component
    from slm_cli.arch.zoo import PRESETS, preset
    from slm_cli.recipe import find_recipe, load_recipe, shipped_recipes

    if model.lower() in PRESETS:
        return parameters_by_component(preset(model.lower(), **model_settings(assignments)))
    if find_recipe(model) or model.lower().endswith(".toml"):
        recipe, vocab_size = load_recipe(model, parse_assignments(assignments)), None
        if recipe.tokenizer.path:
            from slm_cli.checkpoint.open import open_tokenizer

            vocab_size = open_tokenizer(recipe.tokenizer.path).size
        return parameters_by_component(recipe.model_config(vocab_size))
    if model.isidentifier() and not Path(model).exists():
        raise SlmError(
            f"{model} is no preset, recipe or file. {suggest(model, {*PRESETS, *shipped_recipes()})}"
        )
    from slm_cli.checkpoint.report import count_checkpoint

    return count_checkpoint(model, model_settings(assignments), base)


@commands.command("inspect-ckpt", cls=Command, epilog="Example: slm inspect-ckpt runs/quickstart --verify")
def inspect_ckpt(
    ckpt: CkptArgument,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="List every tensor with its statistics.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every weight, and fail on a bad checksum, NaN or Inf.")
    ] = False,
    base: Base = None,
    tokenizer: TokenizerName = None,
    assignments: ModelSettings = None,
    as_json: Json = False,
) -> None:
    """Show what a checkpoint is, and how it was trained.

    If it cannot be loaded, the report says why.
    """
    from slm_cli.checkpoint.report import inspect_checkpoint

    settings = model_settings(assignments)
    report = inspect_checkpoint(
        ckpt, settings=settings, tokenizer=tokenizer, tensors=tensors, check=verify, base=base
    )
    if report.training:
        from slm_cli.train.history import data_settings

        report.training["settings"] |= data_settings(Path(report.file))
    if as_json:
        print_json(asdict(report))
    else:
        print_table((label, text) for label, text in _facts(report, verify) if text)
        if report.tensors:
            print()
            _print_tensors(report.tensors)
        for label, lines in (("Note", report.notes), ("Problem", report.problems)):
            for line in lines:
                print(f"\n{label}: {printable(line)}")
    if report.damaged:
        raise SlmError(f"{ckpt} fails verification. {report.problems[0]}")


def _facts(report: "Report", verified: bool) -> Iterator[tuple[str, str]]:
    yield "file", report.file
    yield "format", report.format + (f", {report.layout} layout" if report.layout else "")
    yield "architecture", report.architecture or "unknown"
    yield "parameters", f"{report.parameters:,} ({short_count(report.parameters)})"
    yield from ((f"  {name}", f"{count:,}") for name, count in report.components.items())
    yield "config", " ".join(f"{key}={value}" for key, value in (report.config or {}).items())
    yield "dtypes", ", ".join(f"{name} ({count:,} tensors)" for name, count in report.dtypes.items())
    yield from (("tied", " = ".join(names)) for names in report.tied)
    yield "prefixes", " ".join(report.prefixes)
    if tokenizer := report.tokenizer:
        facts = [tokenizer["kind"], f"{tokenizer['size']:,} tokens", tokenizer["digest"][:8]]
        if tokenizer["embedded"]:
            facts.append("inside the file")
        if tokenizer["chat_template"]:
            facts.append("chat template")
        yield "tokenizer", ", ".join(facts)
    yield "step", "" if report.step is None else f"{report.step:,}"
    yield from ((name.replace("_", " "), f"{loss:.4f}") for name, loss in report.losses.items())
    yield from _training_facts(report.training) if report.training else ()
    yield "optimizer state", report.optimizer or "none"
    yield "other entries", ", ".join(report.entries)
    yield "verified", "no bad checksum, NaN or Inf" if verified and not report.damaged else ""


def _training_facts(training: dict[str, Any]) -> Iterator[tuple[str, str]]:
    settings = training["settings"]
    amount = f"{short_count(training['tokens'])} tokens"
    if training["epochs"]:
        amount += f" ({training['epochs']:.3g} epochs)"
    processes = f"{training['processes']} processes" if training["processes"] > 1 else None
    hardware = ", ".join(map(str, filter(None, (training["device"], processes, training["precision"]))))
    yield "recipe", training["recipe"]
    yield (
        "trained",
        (
            f"{training['step']:,} of {settings['train.steps']:,} steps, {amount}, "
            f"in {short_duration(training['seconds'])}" + (f" on {hardware}" if hardware else "")
        ),
    )
    yield "weights", "the moving average over those steps" if training["is_average"] else ""
    yield "validation", "on its own training data" if training["is_held_out"] is False else ""
    for section in ("data", "train"):
        values = {
            name.partition(".")[2]: value for name, value in settings.items() if name.startswith(section)
        }
        yield f"[{section}]", " ".join(f"{key}={short_value(value)}" for key, value in values.items())


def _print_tensors(tensors: list[dict[str, Any]]) -> None:
    statistics = ("mean", "std", "min", "max")
    rows: list[tuple[str, ...]] = [("tensor", "shape", "dtype", *statistics)]
    for tensor in tensors:
        numbers = ("-" if tensor[name] is None else f"{tensor[name]:.3g}" for name in statistics)
        rows.append((tensor["name"], str(tensor["shape"]), tensor["dtype"], *numbers))
    print_columns(rows)


@commands.command(cls=Command, epilog="Example: slm convert runs/quickstart model.gguf --dtype q8_0")
def convert(
    ckpt: CkptArgument,
    dst: Annotated[
        Path,
        typer.Argument(
            metavar="DST",
            help="A .pt, .safetensors or .gguf file, or a folder for transformers, PEFT or Ollama.",
        ),
    ],
    to: Annotated[
        Literal["slm", "smolgpt", "cyberslm", "minigpt", "hf", "gguf", "ollama", "peft"] | None,
        typer.Option(
            "--to",
            metavar="FORMAT",
            case_sensitive=False,
            help="hf, gguf, ollama, peft or slm; or smolgpt, cyberslm or minigpt, for those models' original "
            "scripts. By default, DST's ending decides.",
        ),
    ] = None,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16", "q8_0"] | None,
        typer.Option(
            "--dtype",
            metavar="TYPE",
            case_sensitive=False,
            help="fp32, bf16, fp16 or, for GGUF, q8_0. By default the weights keep their type.",
        ),
    ] = None,
    base: Base = None,
    tokenizer: TokenizerName = None,
    assignments: ModelSettings = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="From .pt to .pt, keep only the weights and their config.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace DST if it exists.")] = False,
) -> None:
    """Export a model, or copy it to another format.

    It writes for transformers, PEFT, llama.cpp and Ollama, and as a .pt or .safetensors file.
    """
    from slm_cli.checkpoint.convert import convert as write

    dst, settings = user_path(dst), model_settings(assignments)
    kind = write(
        ckpt,
        dst,
        to=to,
        dtype=dtype,
        tokenizer=tokenizer,
        settings=settings,
        weights_only=weights_only,
        force=force,
        base=base,
    )
    size = sum(file.stat().st_size for file in (dst.iterdir() if dst.is_dir() else [dst]) if file.is_file())
    print(printable(f"Wrote {dst} ({kind}, {short_bytes(size)}) and read it back."))
    if to == "ollama":
        notice(f"Next: ollama create NAME -f {quote(dst / 'Modelfile')}")
