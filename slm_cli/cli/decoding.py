"""The options and the output that generate, chat and eval share."""

import sys
from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slm_cli.cli.options import model_settings
from slm_cli.cli.output import print_json, printable
from slm_cli.decode.settings import BackendName, Quantization, Sampling

if TYPE_CHECKING:
    from slm_cli.decode.engine import Engine
    from slm_cli.decode.job import Completion

DEFAULT = Sampling()

MaxNewTokens = Annotated[int, typer.Option(metavar="N", help="The most tokens to write.")]
Temperature = Annotated[float, typer.Option(metavar="T", help="Lower is more predictable; 0 is greedy.")]
TopK = Annotated[int, typer.Option(metavar="K", help="Draw from the K likeliest tokens; 0 is all.")]
TopP = Annotated[float, typer.Option(metavar="P", help="Draw from the fewest tokens whose mass reaches P.")]
MinP = Annotated[
    float, typer.Option(metavar="P", help="Skip tokens below P times the best one's probability.")
]
Penalty = Annotated[float, typer.Option(metavar="R", help="Above 1, discourages tokens already seen.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes the output repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop before this text. Repeatable.")]
NumSamples = Annotated[int, typer.Option(metavar="N", help="Completions of each prompt.")]
IgnoreEos = Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end-of-text token.")]
Logprobs = Annotated[
    bool, typer.Option("--logprobs", help="Add each token's log-probability. Implies --json.")
]

Backend = Annotated[BackendName, typer.Option(help="auto is cuda-graph on a GPU, else the CPU kernels.")]
Quantize = Annotated[
    Quantization | None, typer.Option(help="Faster and smaller on a CPU, slightly less exact.")
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="CPU threads. All usable cores by default.")]
Compile = Annotated[bool, typer.Option("--compile", help="On a GPU: start a minute later, then run faster.")]


def sampling_from(params: dict[str, Any]) -> Sampling:
    """From a command's parameters, which are named after the fields."""
    return Sampling(**{field.name: params[field.name] for field in fields(Sampling) if field.name in params})


def engine_from(params: dict[str, Any]) -> "Engine":
    """From a command's parameters, which are named after those of `load`."""
    from slm_cli.api import load

    names = ("tokenizer", "backend", "device", "quantize", "threads", "compile")
    options = {name: params[name] for name in names if name in params}
    return load(params["ckpt"], settings=model_settings(params["settings"]), **options).engine


def write(text: str) -> None:
    sys.stdout.write(printable(text))
    sys.stdout.flush()


def print_completions(events: Iterable["str | Completion"]) -> None:
    """One line of JSON for each."""
    for event in events:
        if not isinstance(event, str):
            print_json({name: value for name, value in vars(event).items() if value is not None})
