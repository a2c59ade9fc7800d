"""What a hub dataset will cost a run in disk, download and waiting, judged by a small sample of it."""

import shutil
import tempfile
import time
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from slm_cli.data.corpus import Corpus, id_type, open_folder
from slm_cli.data.documents import open_reader
from slm_cli.data.download import find_download
from slm_cli.data.encoding import ArrayWriter
from slm_cli.data.folders import has_enough
from slm_cli.data.prepare import cache_folder
from slm_cli.data.rows import Row
from slm_cli.data.sources import Source
from slm_cli.data.spec import DataSpec, Decisions, reading_limits
from slm_cli.data.streams import Position, Size, StreamError, open_stream
from slm_cli.errors import SlmError
from slm_cli.files import cache_dir
from slm_cli.numbers import short_bytes, short_count, short_duration
from slm_cli.progress import silent
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import load_tokenizer

_SAMPLE_CHARS = 1 << 21
_TIMED_BYTES = 1 << 23
_USUAL_BYTES_PER_TOKEN = 4  # of a vocabulary that is yet to be trained


class _Sample(NamedTuple):
    size: Size | None
    rows: int
    tokens: float
    is_whole: bool
    has_sequences: bool
    tokenising_seconds: float
    bytes_per_second: float | None


def forecast(
    spec: DataSpec,
    tokenizer: Tokenizer | None,
    block_size: int,
    max_tokens: int | None,
    decisions: Decisions,
) -> str:
    """A line for each hub dataset. `tokenizer` is None if the run has yet to train or fetch it."""
    spec, decisions = spec.resuming(decisions)
    limits = reading_limits(spec, block_size, max_tokens, decisions)
    return "\n".join(
        f"{source}: {_forecast(source, tokenizer, needed, start)}"
        for source, (needed, start) in zip(spec.sources, limits, strict=True)
        if source.is_stream
    )


def _forecast(source: Source, tokenizer: Tokenizer | None, needed: int | None, start: int | None) -> str:
    cached = _cached(source, tokenizer) if tokenizer else None
    if cached and has_enough(cached, needed):
        return "the cache holds all that the run needs."
    have = len(cached) if cached and cached.bookmark else 0
    width = id_type(tokenizer).itemsize if tokenizer else 2
    try:
        sample = _take_sample(source, tokenizer, cached.commit if cached else None)
    except StreamError as error:
        disk = f"up to {_disk(needed - have, width)} " if needed else ""
        return f"{disk}The wait is unknown. {error}"

    rows = sample.rows if sample.is_whole else sample.size and sample.size.rows
    total = round(rows * sample.tokens / sample.rows) if rows else None
    if not (wanted := min(filter(None, (needed, total)), default=None)):
        download = f" Its files take about {short_bytes(sample.size.bytes)}." if sample.size else ""
        return f"the run reads all of it, and the hub does not tell how many tokens that is.{download}"
    missing = max(wanted - have, 0)
    if sample.has_sequences:
        width += 1  # whether the loss counts the token
    sentences = [f"{'about' if total else 'up to'} {_disk(missing, width)}"]
    if have:
        sentences.append(f"It holds {short_count(have)} already.")
    if total and needed and total < needed:
        sentences.append("That is the whole dataset.")
    if not (sample.size and sample.bytes_per_second):
        return " ".join([*sentences, "The wait is unknown, since the hub does not tell the files' sizes."])

    # Without a count of rows, take the files for plain text, which a compressed one is smaller than.
    bytes_per_token = sample.size.bytes / total if total else _USUAL_BYTES_PER_TOKEN
    size = short_bytes(min(missing * bytes_per_token, sample.size.bytes))
    seconds_per_token = bytes_per_token / sample.bytes_per_second
    if tokenizer:
        seconds_per_token += sample.tokenising_seconds / sample.tokens
    sentences.append(
        f"Downloading about {size}{' and tokenising it' if tokenizer else ''} takes about "
        f"{short_duration(max(missing * seconds_per_token, 1))}, at the "
        f"{short_bytes(sample.bytes_per_second)}/s of a short trial."
    )
    if start and needed and total and total >= needed and not sample.has_sequences:
        wait = short_duration(max((start - have) * seconds_per_token, 1))
        when = "at once" if have >= start else f"after about {wait}"
        sentences.append(f"Training starts {when}, and the download goes on beside it.")
    else:
        sentences.append("Training starts after that.")
    if not tokenizer:
        sentences.append("Making the tokenizer and tokenising take more time, which is not known yet.")
    return " ".join(sentences)


def _disk(tokens: int, bytes_per_token: int) -> str:
    data = cache_dir().absolute() / "data"
    folder = next(path for path in (data, *data.parents) if path.exists())
    size, free = tokens * bytes_per_token, shutil.disk_usage(folder).free
    advice = " That is too little: set SLM_CACHE to a folder on a larger disk." if size > free else ""
    return (
        f"{short_count(tokens)} tokens to fetch, which take {short_bytes(size)} in {cache_dir()} "
        f"({short_bytes(free)} free).{advice}"
    )


def _cached(source: Source, tokenizer: Tokenizer) -> Corpus | None:
    folder = cache_folder(source, tokenizer)
    with suppress(SlmError):
        return find_download(folder, folder.name) or open_folder(folder).corpus
    return None


def _take_sample(source: Source, tokenizer: Tokenizer | None, commit: str | None) -> _Sample:
    """Fetch and tokenise the first few megabytes, and keep nothing."""
    reader = open_reader(source)
    rows: list[Row] = []
    with open_stream(str(source), commit or source.commit) as stream:
        characters, is_whole = 0, True
        with closing(stream.batches(Position(), reader.choose_columns)) as batches:
            for row in chain.from_iterable(batch for _, batch in batches):
                if characters >= _SAMPLE_CHARS:
                    is_whole = False
                    break
                rows.append(row)
                characters += len(str(row))
        size, bytes_per_second = stream.size(), stream.bytes_per_second(_TIMED_BYTES)

    encoder = tokenizer or load_tokenizer("bytes")
    encoder.encode_joined([""])  # loads the library, which is not to be timed
    with tempfile.TemporaryDirectory() as folder:
        writer, started = ArrayWriter(Path(folder), reader, encoder, None, silent), time.monotonic()
        writer.write(reader.read(enumerate(rows, 1)))
        seconds = time.monotonic() - started
    if not (tokens := writer.tokens_in(writer.sizes)):
        raise StreamError(f"The first {len(rows):,} rows of {source} hold nothing to learn from.")
    scale = 1 if tokenizer else 1 / _USUAL_BYTES_PER_TOKEN
    return _Sample(
        size, len(rows), tokens * scale, is_whole, len(writer.sizes) > 1, seconds, bytes_per_second
    )
