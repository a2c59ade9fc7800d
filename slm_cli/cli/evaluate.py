"""slm eval."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from slm_cli.cli import decoding as shared
from slm_cli.cli.data import count_option
from slm_cli.cli.options import Encoding, Json, TextField
from slm_cli.cli.output import notice, print_json, print_table, progress_bar
from slm_cli.errors import UsageError

commands = typer.Typer()


@commands.command("eval", epilog="Example: slm eval --ckpt runs/quickstart --data held-out.txt")
@shared.with_options(load=shared.model_options)
def evaluate(
    load: shared.Loader,
    data: Annotated[
        str | None,
        typer.Option(metavar="SRC", help="Text to score. Of conversations, only the replies count."),
    ] = None,
    choices: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='JSONL with "context", "choices" and "answer", or HellaSwag rows.'),
    ] = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens in a window. The model's context, up to 8192.")
    ] = None,
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Score only the first N tokens of --data, such as 50k.")
    ] = None,
    text_field: TextField = "text",
    encoding: Encoding = "utf-8",
    json: Json = False,
) -> None:
    """Measure a model's loss on text, or its accuracy on multiple-choice questions."""
    limit = None if max_tokens is None else count_option("--max-tokens", max_tokens, least=2)
    with progress_bar() as progress:
        if data is not None and choices is None:
            from slm_cli.data.prepare import prepare
            from slm_cli.data.sources import Source
            from slm_cli.evaluate.text import evaluate_text

            source = Source(data, text_field, encoding)
            engine = load()
            corpus = prepare(source, engine.tokenizer, max_tokens=limit, progress=progress)
            corpus, part = (corpus.held_out, "the val files of ") if corpus.held_out else (corpus, "")
            notice(f"Scoring {part}{source}: {corpus.summary}.")
            scores = asdict(evaluate_text(engine, [corpus], context, limit, progress))
        elif choices is not None and data is None:
            from slm_cli.evaluate.choices import evaluate_choices
            from slm_cli.evaluate.questions import read_questions

            questions = read_questions(choices, encoding)
            scores = asdict(evaluate_choices(load(), questions, context, progress))
        else:
            raise UsageError("Give either --data SRC, to score text, or --choices FILE, to score answers.")
    if json:
        print_json(scores)
    else:
        print_table(
            (name.replace("_", " "), _shown(name, scores)) for name in scores if "_stderr" not in name
        )


def _shown(name: str, scores: dict[str, float]) -> str:
    value = scores[name]
    if f"{name}_stderr" in scores:
        return f"{value:.2%} ± {scores[f'{name}_stderr']:.2%}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
