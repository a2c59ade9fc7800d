"""Options that several commands take."""

from collections.abc import Iterable
from typing import Annotated

import typer

from slm_cli.errors import UsageError

CKPT_HELP = "A run folder, a checkpoint or GGUF file, a Hugging Face or PEFT folder, or a hub id."

Ckpt = Annotated[str, typer.Option("--ckpt", metavar="CKPT", help=CKPT_HELP)]
Base = Annotated[
    str | None,
    typer.Option(
        "--base", metavar="CKPT", help="For a LoRA adapter: its base model, if not the one it names."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else on stdout.")]
Device = Annotated[str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:N or mps.")]
TokenizerName = Annotated[
    str | None,
    typer.Option(
        "--tokenizer",
        metavar="TOK",
        help="gpt2, bytes, a vocabulary file, or a model (run, checkpoint, folder or hub id) whose "
        "tokenizer to use.",
    ),
]
ModelSettings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="model.KEY=VALUE",
        help="A model setting that the checkpoint does not record, such as model.n_head=8. Repeatable.",
    ),
]
TextField = Annotated[
    str, typer.Option("--text-field", metavar="NAME", help="The field or column that holds the text.")
]
Encoding = Annotated[str, typer.Option("--encoding", metavar="NAME", help="The encoding of text files.")]


def parse_assignments(assignments: Iterable[str] | None) -> list[tuple[str, str, str]]:
    """Each `--set section.key=value` as (section, key, value)."""
    parsed = []
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        section, dot, key = name.strip().partition(".")
        if not (equals and dot):
            raise UsageError(
                f"--set {assignment}: write it as section.key=value, "
                "such as train.lr=0.003 or model.n_layer=4."
            )
        parsed.append((section, key, value.strip()))
    return parsed


def model_settings(assignments: Iterable[str] | None) -> dict[str, str]:
    """The `--set model.key=value` options of a command that opens a checkpoint."""
    settings = {}
    for section, key, value in parse_assignments(assignments):
        if section != "model":
            raise UsageError(f"--set {section}.{key}: this command takes only model.* settings.")
        settings[key] = value
    return settings
