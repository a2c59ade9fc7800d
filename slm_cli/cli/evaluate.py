"""slm eval."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slm_cli.cli import decoding as shared
from slm_cli.cli.data import Exclude, count_option
from slm_cli.cli.options import Encoding, Json, TextField
from slm_cli.cli.output import notice, print_json, print_table, progress_bar
from slm_cli.decode.settings import Sampling, SamplingOptions
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import user_path
from slm_cli.progress import Progress

if TYPE_CHECKING:
    from slm_cli.data.sources import Source

commands = typer.Typer()


@commands.command("eval", epilog="Example: slm eval --ckpt runs/quickstart")
@shared.with_options(
    load=shared.model_options, variables=shared.template_options, constraint=shared.constraint_options
)
def evaluate(
    *,
    command: typer.Context,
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
        int | None, typer.Option(metavar="N", help="Tokens in a window. The model's context, up to 8192.")
    ] = None,
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Score only the first N tokens of --data, such as 50k.")
    ] = None,
    exclude: Exclude = None,
    text_field: TextField = "text",
    encoding: Encoding = "utf-8",
    json: Json = False,
) -> None:
    """Measure a model's loss or accuracy."""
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
        elif data:
            from slm_cli.data.sources import Source

            sources = [Source(each, text_field, encoding, exclude=tuple(exclude or ())) for each in data]
            scores = _score_sources(load, sources, context, limit, progress)
        else:
            scores = _score_held_out(load, command.params["ckpt"], context, limit, progress)
    if json:
        print_json(scores)
        return
    for miss in scores.pop("misses", ()):
        cut = " (cut at the length limit)" if miss["was_cut"] else ""
        shared.write(
            f"{miss['place']}\n  prompt:   {miss['prompt']}\n  expected: {miss['expected']}\n"
            f"  answer:   {miss['answer']}{cut}\n\n"
        )
    print_table((name.replace("_", " "), _shown(name, scores)) for name in scores if "_stderr" not in name)


def _score_answers(
    load: shared.Loader,
    path: Path,
    encoding: str,
    variables: dict[str, Any],
    sampling: Sampling,
    progress: Progress,
) -> dict[str, Any]:
    from slm_cli.decode.prompts import read_chats
    from slm_cli.evaluate.answers import evaluate_answers

    given = read_chats(path, encoding, variables=variables)
    rows = [row for row in given if row.is_desirable]
    if not rows:
        raise SlmError(f"Every reply in {path} is marked as one not to learn. Give rows with right answers.")
    if len(rows) < len(given):
        notice(f"Leaving out {len(given) - len(rows):,} rows whose reply is marked as one not to learn.")
    scores = asdict(evaluate_answers(load(), rows, sampling, progress))
    wrong = [answer._asdict() for answer in scores.pop("answers") if not answer.is_exact]
    return scores | {"misses": [{key: miss[key] for key in miss if key != "is_exact"} for miss in wrong]}


def _score_sources(
    load: shared.Loader, sources: list["Source"], context: int | None, limit: int | None, progress: Progress
) -> dict[str, Any]:
    """Of a dataset that is split, only the part that is set aside is scored."""
    from slm_cli.data.prepare import prepare
    from slm_cli.data.provenance import content_digests
    from slm_cli.evaluate.text import evaluate_text

    sources = [source.for_scoring for source in sources]
    model = load.model()
    corpora, is_trained_on = [], False
    for source in sources:
        corpus = prepare(source, model.tokenizer, max_tokens=limit, progress=progress)
        split = "validation" if corpus.held_out else source.split
        corpora.append(corpus := corpus.held_out or corpus)
        notice(f"Scoring {'' if split == 'train' else f'the {split} files of '}{source}: {corpus.summary}.")
        if set(content_digests(source, corpus)) & set(model.info.get("trained_on", ())):
            is_trained_on = True
            notice(
                f"The model was trained on {source}, so this is a training loss, and flatters it. "
                "Give its run folder without --data to score the text that the run held out.",
                style="yellow",
            )
    scores = asdict(evaluate_text(model.engine, corpora, context, limit, progress))
    return scores | ({"training_data": True} if is_trained_on else {})


def _score_held_out(
    load: shared.Loader, ckpt: str, context: int | None, limit: int | None, progress: Progress
) -> dict[str, Any]:
    from slm_cli.data.provenance import held_out_corpora, read_provenance
    from slm_cli.evaluate.text import evaluate_text

    path = user_path(ckpt)
    folder = path.parent if path.is_file() else path
    provenance = read_provenance(folder)
    model = load.model() if provenance else None
    # A file that merely lies in a run folder may be any model.
    if not (
        provenance
        and model
        and provenance["digest"].startswith(model.info.get("identity", {}).get("data", "-"))
    ):
        raise UsageError(
            f"{ckpt} is not a run that records what it held out. "
            "Give either --data SRC, to score text, or --choices FILE, to score answers."
        )
    corpora = held_out_corpora(folder, provenance, model.tokenizer, progress)
    notice(f"Scoring the {sum(map(len, corpora)):,} tokens that {folder} held out.")
    return asdict(evaluate_text(model.engine, corpora, context or provenance["block_size"], limit, progress))


def _shown(name: str, scores: dict[str, float]) -> str:
    value = scores[name]
    if f"{name}_stderr" in scores:
        return f"{value:.2%} ± {scores[f'{name}_stderr']:.2%}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
