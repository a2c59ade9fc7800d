"""slm eval."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from slm_cli.cli import decoding as shared
from slm_cli.cli.data import Exclude, count_option
from slm_cli.cli.help import Command
from slm_cli.cli.options import Encoding, Json, TextField
from slm_cli.cli.output import print_json, print_table, progress_bar
from slm_cli.decode.settings import Sampling, SamplingOptions
from slm_cli.errors import UsageError
from slm_cli.progress import Progress

commands = typer.Typer()

_LABELS = {
    "top1_accuracy": "top-1 accuracy",
    "top5_accuracy": "top-5 accuracy",
    "accuracy_norm": "accuracy, by length",
}


@commands.command("eval", cls=Command, epilog="Example: slm eval --ckpt runs/quickstart")
@shared.with_options(
    load=shared.model_options, variables=shared.template_options, constraint=shared.constraint_options
)
def evaluate(
    *,
    load: shared.Loader,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SRC",
            help="Text or conversations to score. Repeatable. [default: what the run held out]",
        ),
    ] = None,
    choices: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='JSONL with "context", "choices" and "answer", or HellaSwag rows.'),
    ] = None,
    answers: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Conversations to answer greedily and compare with their last reply."
        ),
    ] = None,
    misses: Annotated[bool, typer.Option("--misses", help="List the wrong answers of --answers.")] = False,
    variables: dict[str, Any],
    constraint: SamplingOptions,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Tokens in each window of text. [default: the model's context, up to 8192]"
        ),
    ] = None,
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Score only the first N tokens of --data, such as 50k.")
    ] = None,
    exclude: Exclude = None,
    text_field: TextField = "text",
    encoding: Encoding = "utf-8",
    json: Json = False,
) -> None:
    """Measure a model's loss or accuracy.

    Give --data, --choices or --answers. With none, it scores the text that the run held out.
    """
    limit = None if max_tokens is None else count_option("--max-tokens", max_tokens, least=2)
    if sum(map(bool, (data, choices, answers))) > 1:
        raise UsageError("Give either --data SRC, --choices FILE or --answers FILE, and not two of them.")
    if not answers and (misses or variables or any(value is not None for value in constraint.values())):
        raise UsageError("--misses, --chat-template-kwargs, --json-schema and --regex need --answers FILE.")
    if answers and (context or limit or exclude or text_field != "text"):
        raise UsageError("--context, --max-tokens, --exclude and --text-field do not apply to --answers.")
    with progress_bar() as progress:
        if answers:
            sampling = Sampling(
                temperature=0, json_schema=constraint["json_schema"], regex=constraint["regex"]
            )
            scores = _score_answers(load, answers, encoding, variables, sampling, progress)
            if not misses:
                del scores["misses"]
        elif choices:
            from slm_cli.evaluate.choices import evaluate_choices
            from slm_cli.evaluate.questions import read_questions

            questions = read_questions(choices, encoding)
            scores = asdict(evaluate_choices(load(), questions, context, progress))
        else:
            if not data:
                from slm_cli.evaluate.sources import find_run

                find_run(load.ckpt)  # a large model need not load only to be refused
            reading: dict[str, Any] = {
                "exclude": exclude or (),
                "text_field": text_field,
                "encoding": encoding,
            }
            result = load.model().evaluate(
                data or None, context=context, max_tokens=limit, progress=progress, **reading
            )
            scores = asdict(result)
            if not result.training_data:
                del scores["training_data"]
    if json:
        print_json(scores)
        return
    for miss in scores.pop("misses", ()):
        cut = " (cut at the length limit)" if miss["was_cut"] else ""
        shared.write(
            f"{miss['place']}\n  prompt:   {miss['prompt']}\n  expected: {miss['expected']}\n"
            f"  answer:   {miss['answer']}{cut}\n\n"
        )
    names = [name for name, value in scores.items() if "_stderr" not in name and value is not False]
    print_table((_LABELS.get(name, name.replace("_", " ")), _shown(name, scores)) for name in names)


def _score_answers(
    load: shared.Loader,
    path: Path,
    encoding: str,
    variables: dict[str, Any],
    sampling: Sampling,
    progress: Progress,
) -> dict[str, Any]:
    from slm_cli.evaluate.answers import evaluate_answers, read_answered_rows

    rows = read_answered_rows(path, encoding, variables)
    result = evaluate_answers(load(), rows, sampling, progress)
    scores = {name: value for name, value in vars(result).items() if name != "answers"}
    misses = [
        {key: value for key, value in miss._asdict().items() if key != "is_exact"} for miss in result.misses
    ]
    return scores | {"misses": misses}


def wilson_interval(share: float, trials: float, z: float = 1.96) -> tuple[float, float]:
    """Wilson's score interval. Unlike the standard error, it keeps a width when all or none were right."""
    prior = z**2 / trials
    centre = (share + prior / 2) / (1 + prior)
    radius = z * math.sqrt((share * (1 - share) + prior / 4) / trials) / (1 + prior)
    return max(0.0, centre - radius), min(1.0, centre + radius)


def _shown(name: str, scores: dict[str, float]) -> str:
    value = scores[name]
    if f"{name}_stderr" in scores:
        trials = next(scores[count] for count in ("rows", "questions", "tokens") if count in scores)
        low, high = wilson_interval(value, trials)
        return f"{value:.1%} (95% interval {low:.1%} to {high:.1%})"
    if value is True:
        return "yes"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
