"""The options and the output that generate, chat and eval share."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from slm_cli.cli.options import Base, Ckpt, Device, ModelSettings, TokenizerName, model_settings
from slm_cli.cli.output import notice, print_json, printable
from slm_cli.decode.settings import BackendName, Drafting, Quantization, Sampling, SamplingOptions
from slm_cli.errors import SlmError, UsageError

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
    base: Base = None,
    tokenizer: TokenizerName = None,
    assignments: ModelSettings = None,
    quantize: Annotated[
        Quantization | None,
        typer.Option(metavar="int8", help="8-bit weights: faster on a CPU, and slightly less exact."),
    ] = None,
    backend: Annotated[
        BackendName,
        typer.Option(
            metavar="NAME",
            help="What runs the model: cpu, triton, cuda-graph or torch. auto takes the fastest that can.",
        ),
    ] = "auto",
    device: Device = "auto",
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="CPU threads. All usable cores by default.")
    ] = None,
    draft: Annotated[
        Drafting,
        typer.Option(
            metavar="auto|off", help="Guess repeated text ahead, on a CPU. It never changes the output."
        ),
    ] = "auto",
) -> Loader:
    return Loader(
        ckpt,
        assignments,
        base=base,
        tokenizer=tokenizer,
        backend=backend,
        device=device,
        quantize=quantize,
        threads=threads,
        draft=draft,
    )


def constraint_options(
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write JSON that this schema allows.")
    ] = None,
    regex: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Write text that this regular expression matches.")
    ] = None,
) -> SamplingOptions:
    return {"json_schema": None if json_schema is None else _read_schema(json_schema), "regex": regex}


def _read_schema(path: Path) -> Any:
    from slm_cli.decode.json_schema import MAX_SCHEMA_CHARS

    if str(path).lstrip().startswith("{"):
        raise UsageError("--json-schema takes a file. Save the schema, and give its name.")
    limit = 16 * MAX_SCHEMA_CHARS  # with room for indentation and UTF-16
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise SlmError(f"{path} is too large: a schema may have {MAX_SCHEMA_CHARS:,} characters.")
    try:
        schema = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SlmError(f"{path} is not JSON ({error}). Mend the file.") from None
    if not isinstance(schema, dict):
        raise SlmError(f'{path} must hold one JSON schema, such as {{"type": "object"}}.')
    return schema


def template_options(
    chat_template_kwargs: Annotated[
        str | None,
        typer.Option(
            metavar="JSON", help='Switches of the chat template, such as {"enable_thinking": false}.'
        ),
    ] = None,
) -> dict[str, Any]:
    try:
        variables = json.loads(chat_template_kwargs or "{}")
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise UsageError(
            f"--chat-template-kwargs must be a JSON object, not {chat_template_kwargs}. "
            """Quote it, as in '{"enable_thinking": false}'."""
        )
    return variables


def _or_the_models(help: str, default: float) -> str:
    return f"{help} [default: the model's own, or {default:g}]"


def sampling_options(
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", help="The most tokens to write.")
    ] = Sampling.max_new_tokens,
    temperature: Annotated[
        float | None,
        typer.Option(
            metavar="T", help=_or_the_models("Lower is more predictable; 0 is greedy.", Sampling.temperature)
        ),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(
            metavar="K", help=_or_the_models("Draw from the K likeliest tokens; 0 is all.", Sampling.top_k)
        ),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(
            metavar="P",
            help=_or_the_models(
                "Draw from the fewest tokens whose probabilities add up to P.", Sampling.top_p
            ),
        ),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(
            metavar="P",
            help=_or_the_models("Skip tokens below P times the best one's probability.", Sampling.min_p),
        ),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(
            metavar="R",
            help=_or_the_models("Above 1, discourages tokens already seen.", Sampling.repetition_penalty),
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the output repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Stop before this text. Repeatable.")
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the end-of-text token.")
    ] = False,
    num_samples: Annotated[
        int, typer.Option(metavar="N", help="How many completions to write for each prompt.")
    ] = 1,
    logprobs: Annotated[
        bool, typer.Option("--logprobs", help="Add each token's log-probability. Implies --json.")
    ] = False,
) -> SamplingOptions:
    given = {name: value for name, value in locals().items() if value is not None}  # named after the fields
    return cast(SamplingOptions, given)


def load_to_generate(
    load: Loader, compile: bool, prompts: Sequence[str] | None, options: SamplingOptions
) -> tuple["Engine", Sampling]:
    """Wrong options are refused before the model is loaded. `prompts` are all there will be, if known."""
    from slm_cli.decode.choose import Workload

    asked = Sampling(**options)
    model = load.model(compile, None if prompts is None else Workload.of(prompts, asked))
    report_defaults(model, options)
    return model.engine, model.sampling(**options)


def report_defaults(model: "Model", options: SamplingOptions) -> None:
    if own := [f"{name} {value:g}" for name, value in model.sampling_defaults.items() if name not in options]:
        notice(f"Sampling with the model's own {', '.join(own)}.", style="dim")


def report_cuts(events: Iterable["str | Completion"], sampling: Sampling) -> Iterator["str | Completion"]:
    """Pass events on, and say at the end if any constrained output did not end by itself."""
    cut: Counter[str] = Counter()
    for event in events:
        if sampling.is_constrained and not isinstance(event, str) and event.finish_reason != "eos":
            cut[event.finish_reason] += 1
        yield event
    causes = {"length": f"at {sampling.max_new_tokens:,} tokens (--max-new-tokens)", "stop": "by --stop"}
    for reason, count in cut.items():
        which = "The output was" if count == 1 else f"{count:,} outputs were"
        notice(f"{which} cut {causes[reason]}, and may not match.", style="yellow")


def write(text: str) -> None:
    sys.stdout.write(printable(text))
    sys.stdout.flush()


def print_completions(events: Iterable["str | Completion"]) -> None:
    """One line of JSON for each."""
    for event in events:
        if not isinstance(event, str):
            print_json({name: value for name, value in vars(event).items() if value is not None})
