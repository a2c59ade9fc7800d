"""The options and the output that generate, chat and eval share."""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slm_cli.cli.options import Ckpt, Device, ModelSettings, TokenizerName, model_settings
from slm_cli.cli.output import print_json, printable
from slm_cli.decode.settings import BackendName, Quantization, Sampling

if TYPE_CHECKING:
    from slm_cli.api import Model
    from slm_cli.decode.choose import Workload
    from slm_cli.decode.engine import Engine
    from slm_cli.decode.request import Completion

Command = Callable[..., None]
Compile = Annotated[
    bool,
    typer.Option("--compile", help="Use the cuda-graph back end with torch.compile. Starts a minute later."),
]


class Loader:
    """Loads the model on demand, so that a command can check its other inputs first."""

    def __init__(self, ckpt: str, assignments: list[str] | None, **options: Any) -> None:
        self.ckpt, self._assignments, self._options = ckpt, assignments, options

    def model(self, compile: bool = False, workload: "Workload | None" = None) -> "Model":
        from slm_cli.api import load

        settings = model_settings(self._assignments)
        return load(self.ckpt, settings=settings, compile=compile, workload=workload, **self._options)

    def __call__(self, compile: bool = False) -> "Engine":
        return self.model(compile).engine


def with_options(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Put a function's options in place of the command's parameter of that name, which gets its result."""

    def decorate(command: Command) -> Command:
        members = {name: signature(group).parameters for name, group in groups.items()}

        @wraps(command)
        def run(**values: Any) -> None:
            for name, group in groups.items():
                values[name] = group(**{option: values.pop(option) for option in members[name]})
            command(**values)

        options = [
            option.replace(kind=Parameter.KEYWORD_ONLY)
            for name, own in signature(command).parameters.items()
            for option in members.get(name, {name: own}).values()
        ]
        run.__annotations__ = {option.name: option.annotation for option in options}
        run.__signature__ = Signature(options)  # type: ignore[attr-defined]
        return run

    return decorate


def model_options(
    ckpt: Ckpt,
    tokenizer: TokenizerName = None,
    assignments: ModelSettings = None,
    quantize: Annotated[
        Quantization | None, typer.Option(help="Faster and smaller on a CPU, slightly less exact.")
    ] = None,
    backend: Annotated[
        BackendName, typer.Option(help="What runs the model. auto takes the fastest that can.")
    ] = "auto",
    device: Device = "auto",
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="CPU threads. All usable cores by default.")
    ] = None,
) -> Loader:
    return Loader(
        ckpt,
        assignments,
        tokenizer=tokenizer,
        backend=backend,
        device=device,
        quantize=quantize,
        threads=threads,
    )


def sampling_options(
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", help="The most tokens to write.")
    ] = Sampling.max_new_tokens,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="Lower is more predictable; 0 is greedy.")
    ] = Sampling.temperature,
    top_k: Annotated[
        int, typer.Option(metavar="K", help="Draw from the K likeliest tokens; 0 is all.")
    ] = Sampling.top_k,
    top_p: Annotated[
        float, typer.Option(metavar="P", help="Draw from the fewest tokens whose mass reaches P.")
    ] = Sampling.top_p,
    min_p: Annotated[
        float, typer.Option(metavar="P", help="Skip tokens below P times the best one's probability.")
    ] = Sampling.min_p,
    repetition_penalty: Annotated[
        float, typer.Option(metavar="R", help="Above 1, discourages tokens already seen.")
    ] = Sampling.repetition_penalty,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the output repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Stop before this text. Repeatable.")
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the end-of-text token.")
    ] = False,
    num_samples: Annotated[int, typer.Option(metavar="N", help="Completions of each prompt.")] = 1,
    logprobs: Annotated[
        bool, typer.Option("--logprobs", help="Add each token's log-probability. Implies --json.")
    ] = False,
) -> Sampling:
    return Sampling(**locals())  # the options are named after its fields


def write(text: str) -> None:
    sys.stdout.write(printable(text))
    sys.stdout.flush()


def print_completions(events: Iterable["str | Completion"]) -> None:
    """One line of JSON for each."""
    for event in events:
        if not isinstance(event, str):
            print_json({name: value for name, value in vars(event).items() if value is not None})
