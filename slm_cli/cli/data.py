"""`slm prepare` and `slm train-tokenizer`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slm_cli.cli.help import Command
from slm_cli.cli.options import Encoding, Json, TextField, TokenizerName
from slm_cli.cli.output import notice, print_json, printable, progress_bar
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import atomic, user_path
from slm_cli.numbers import parse_count, short_bytes

if TYPE_CHECKING:
    from slm_cli.data.sources import Source
    from slm_cli.text.tokenizer import Tokenizer

commands = typer.Typer()

Exclude = Annotated[
    list[str] | None,
    typer.Option(
        "--exclude", metavar="GLOB", help="Files to leave out of a folder, such as '*.log'. Repeatable."
    ),
]
Src = Annotated[
    str,
    typer.Argument(
        metavar="SRC",
        help="A text, JSONL, CSV or Parquet file, a folder or quoted glob of them, or a hub dataset as "
        "hf:NAME[@REVISION][:CONFIG[:SPLIT]], to which you may add :data_dir=DIR or :data_files=GLOB.",
    ),
]


@commands.command(cls=Command, epilog="Example: slm prepare corpus/ --tokenizer gpt2 --out tokens")
def prepare(
    src: Src,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for the tokens. [default: the cache]")
    ] = None,
    tokenizer: TokenizerName = None,
    max_tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Stop after this many tokens, such as 2B.")
    ] = None,
    exclude: Exclude = None,
    text_field: TextField = "text",
    encoding: Encoding = "utf-8",
    as_json: Json = False,
) -> None:
    """Turn text into tokens ahead of training.

    `slm train` does this by itself. Use this command to check how data is read, or to download it before a
    job starts. The default tokenizer is GPT-2's. A download that was stopped goes on from where it was.
    """
    from slm_cli.data.cache import data_folder
    from slm_cli.data.documents import REMARKS
    from slm_cli.data.prepare import prepare
    from slm_cli.data.sources import Source

    limit = None if max_tokens is None else count_option("--max-tokens", max_tokens)
    source = Source(src, text_field, encoding, exclude=tuple(exclude or ()))
    vocabulary = _tokenizer(tokenizer, source)
    with progress_bar() as progress:
        corpus = prepare(source, vocabulary, out=out, max_tokens=limit, progress=progress)
        if limit and not out and len(corpus.head(limit)) < len(corpus):
            if source.is_stream:  # fetching less of it again would help nobody
                notice(f"The cache holds more than {limit:,} tokens of {source}. For so many, add --out.")
            else:
                out = data_folder(f"{corpus.digest}-{limit}")
                corpus = prepare(source, vocabulary, out=out, max_tokens=limit, progress=progress)
    folder = str(out or corpus.folder or source)
    if not as_json:
        validation = f"; for validation, {corpus.held_out.summary}" if corpus.held_out else ""
        print(printable(f"{folder}: {corpus.summary}{validation}"))
        return
    counts = {name: corpus.counts.get(name, 0) for name in (*REMARKS, "unknown")}
    print_json(
        {
            "out": folder,
            "tokens": len(corpus),
            "documents": corpus.counts.get("documents"),
            **counts,
            "validation_tokens": len(corpus.held_out or ()),
            "left_out": {reason: list(map(str, paths)) for reason, paths in corpus.left_out.items()},
            "chat": corpus.is_chat,
            "complete": corpus.is_complete,
            "commit": corpus.commit,
            "dtype": corpus.shards[0].dtype.name,
            "digest": corpus.digest,
            "tokenizer": {"kind": vocabulary.kind, "size": vocabulary.size, "digest": vocabulary.digest},
        }
    )


@commands.command(
    cls=Command, epilog="Example: slm train-tokenizer corpus/ --vocab-size 8k --out tokenizer.model"
)
def train_tokenizer(
    src: Src,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file for the vocabulary.")] = Path(
        "tokenizer.model"
    ),
    vocab_size: Annotated[
        str, typer.Option(metavar="N", help="How many tokens the vocabulary has, such as 8k.")
    ] = "32000",
    exclude: Exclude = None,
    text_field: TextField = "text",
    encoding: Encoding = "utf-8",
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Train a vocabulary on your text.

    It is SentencePiece BPE, and decodes any text exactly. A part of the text is held out, to report how
    many bytes a token stands for: the more, the more text fits a model's context.
    """
    from slm_cli.data.listing import describe_left_out
    from slm_cli.data.sources import Source
    from slm_cli.data.vocabulary import train_and_measure

    size, out = count_option("--vocab-size", vocab_size), user_path(out)
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder. Name a file, such as {out / 'tokenizer.model'}.")
    source = Source(src, text_field, encoding, exclude=tuple(exclude or ()))
    with progress_bar() as progress:
        tokenizer, held_out = train_and_measure(source, size, progress)
    unread = source.left_out | ({"validation": source.validation.files} if source.validation else {})
    if unread:
        notice(f"In {source}: {'; '.join(describe_left_out(unread))}.")
    model = tokenizer.data
    is_same = out.is_file() and out.stat().st_size == len(model) and out.read_bytes() == model
    if out.exists() and not (force or is_same):
        raise SlmError(f"{out} exists, and models may depend on it. Choose another --out, or add --force.")
    with atomic(out) as draft:
        draft.write_bytes(model)
    bytes_per_token = held_out.bytes / held_out.tokens if held_out.tokens else None
    if as_json:
        print_json(
            {
                "out": str(out),
                "vocab_size": tokenizer.size,
                "bytes_per_token": bytes_per_token,
                "held_out_bytes": held_out.bytes,
                "held_out_tokens": held_out.tokens,
                "digest": tokenizer.digest,
            }
        )
    elif bytes_per_token:
        measured = f"{bytes_per_token:.2f} bytes per token on {short_bytes(held_out.bytes)} of held-out text"
        print(printable(f"{out}: {tokenizer.size:,} pieces, {measured}"))
    else:
        print(printable(f"{out}: {tokenizer.size:,} pieces"))
        notice(f"{source} has too little distinct text to hold any out, so bytes per token are not measured.")


def _tokenizer(name: str | None, source: "Source") -> "Tokenizer":
    from slm_cli.checkpoint.open import open_tokenizer
    from slm_cli.data.prepare import prepared_tokenizer

    return open_tokenizer(name) if name else prepared_tokenizer(source) or open_tokenizer("gpt2")


def count_option(option: str, text: str, least: int = 1) -> int:
    """A number typed as 32000, 32k or 1e6."""
    try:
        count = parse_count(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}.") from None
    if count < least:
        raise UsageError(f"{option} must be at least {least}, not {text}.")
    return count
