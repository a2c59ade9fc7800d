"""Train a lossless SentencePiece BPE vocabulary on a source."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slm_cli.data.cache import make_once, mark_in_use, tokenizer_file
from slm_cli.data.documents import Reader, open_reader
from slm_cli.data.prepare import check_files, prepared_tokenizer
from slm_cli.data.sources import Source, hash_values
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import atomic
from slm_cli.machine import usable_cpus
from slm_cli.progress import Progress, silent
from slm_cli.text.chat import Chat
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import load_tokenizer

MIN_SIZE, MAX_SIZE = 261, 1_000_000
_SAMPLE_CHARS_PER_PIECE = 1000
_MAX_SAMPLE_CHARS = 100 * 10**6
_MAX_READ_CHARS = 2 * 10**9
_EXCERPT_CHARS = 4096
_HELD_OUT_STRIDE = 20
_MAX_HELD_OUT_CHARS = 10**6
_LEAST_COPY_CHARS = 32
_LINE = re.compile(r"[^\n]{1,512}(?![^ \n])|[^\n]{1,512}")  # long lines are split, at a space if there is one

_SETTINGS: dict[str, Any] = {
    "model_type": "bpe",
    # Lossless: nothing is normalised, added or removed, and rare characters are spelt in bytes.
    "normalization_rule_name": "identity",
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
    "character_coverage": 0.9995,
    "allow_whitespace_only_pieces": True,
    # CyberSLM's control tokens, so that its loader can use the file.
    **{f"{name}_id": index for index, name in enumerate(("pad", "unk", "bos", "eos"))},
    "bos_piece": "<bos>",
    "eos_piece": "<eos>",
}


class Compression(NamedTuple):
    """The length of some held-out text. Both are 0 if there was none."""

    bytes: int
    tokens: int


def train_tokenizer(
    sources: Sequence[Source], vocab_size: int, progress: Progress = silent, *, is_exact: bool = True
) -> Tokenizer:
    """The same text and size always give the same vocabulary, which is cached.

    Unless `is_exact`, the size shrinks to what the text can fill, and grows for a large script.
    """
    if theirs := _check_request(sources, vocab_size):
        return theirs
    key = hash_values([source.fingerprint(progress) for source in sources], vocab_size, is_exact, _SETTINGS)
    path = tokenizer_file(key)

    def make() -> None:
        _write(path, _train(sources, _samples(sources, vocab_size, progress), vocab_size, progress, is_exact))

    mark_in_use(path)
    make_once(path, path.exists, make)
    return load_tokenizer(path)


def train_and_measure(source: Source, vocab_size: int, progress: Progress) -> tuple[Tokenizer, Compression]:
    """A vocabulary, and how it does on the source's validation files or else on a part that is held out."""
    if theirs := _check_request([source], vocab_size):
        return theirs, Compression(0, 0)
    contents = [part.fingerprint(progress) for part in (source, source.validation) if part]
    path = tokenizer_file(hash_values(contents, vocab_size, _SETTINGS, "held out"))
    figures = path.with_suffix(".json")

    def make() -> None:
        sample = _samples([source], vocab_size, progress)
        if source.validation:
            held_out = _sample(source.validation, _MAX_HELD_OUT_CHARS // 2, progress)
        else:
            sample, held_out = _hold_out(sample)
        _write(path, _train([source], sample, vocab_size, progress, is_exact=True))
        _write(figures, json.dumps(_measure(load_tokenizer(path), held_out, sample)).encode())

    mark_in_use(path)
    make_once(path, lambda: path.exists() and figures.exists(), make)
    return load_tokenizer(path), Compression(*json.loads(figures.read_bytes()))


def _check_request(sources: Sequence[Source], vocab_size: int) -> Tokenizer | None:
    """Returns the vocabulary that prepared data brings, if it is the one asked for."""
    if not MIN_SIZE <= vocab_size <= MAX_SIZE:
        raise UsageError(
            f"The vocabulary size must be from {MIN_SIZE} (256 bytes, four control tokens and a piece) "
            f"to {MAX_SIZE:,}, not {vocab_size:,}."
        )
    for source in sources:
        if source.is_prepared or source.is_token_files:
            theirs = prepared_tokenizer(source)
            if theirs and (theirs.kind, theirs.size) == ("sentencepiece", vocab_size):
                return theirs
            raise SlmError(
                f"{source} holds tokens, and a vocabulary is trained on text. "
                "Give the text, or name the tokenizer that made them (tokenizer.path in a recipe)."
            )
    return None


def _write(path: Path, content: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content)


def _hold_out(sample: list[str]) -> tuple[list[str], list[str]]:
    """The text that trains, and evenly spaced passages that do not: a twentieth, or less of a large text."""
    total = sum(map(len, sample))
    length = min(max(total // 400, 64), 1024)
    # A passage runs on to the end of its line or, in a long line, of its word.
    pattern = re.compile(rf".{{1,{length}}}(?:[^\n]{{0,{length}}}\n+|\S{{0,32}})", re.DOTALL)
    passages = [passage for excerpt in sample for passage in pattern.findall(excerpt)]
    stride = max(_HELD_OUT_STRIDE, total // _MAX_HELD_OUT_CHARS)
    held_out = passages[stride // 2 :: stride]
    del passages[stride // 2 :: stride]
    return passages, held_out


def _measure(tokenizer: Tokenizer, held_out: list[str], trained: list[str]) -> Compression:
    """Long lines that also trained are copies, and are left out. Short ones recur in any text."""
    passages = [passage.splitlines(keepends=True) for passage in held_out]
    copies = {line for lines in passages for line in lines}
    copies.intersection_update(line for text in trained for line in text.splitlines(keepends=True))
    passages = [
        [line for line in lines if line not in copies or len(line) < _LEAST_COPY_CHARS] for lines in passages
    ]
    texts = list(filter(None, map("".join, passages)))
    seen = sum(len(line) for lines in passages for line in lines if line in copies)
    if 2 * seen >= sum(map(len, texts)):  # the text is mostly the same few lines
        return Compression(0, 0)
    return Compression(sum(len(text.encode()) for text in texts), sum(map(len, tokenizer.encode_each(texts))))


def _samples(sources: Sequence[Source], vocab_size: int, progress: Progress) -> list[str]:
    budget = min(vocab_size * _SAMPLE_CHARS_PER_PIECE, _MAX_SAMPLE_CHARS) // len(sources)
    sample: list[str] = []
    for source in sources:
        check_files(source)
        sample += _sample(source, budget, progress)
        source.check_unchanged()
    return sample


def _train(
    sources: Sequence[Source], sample: list[str], vocab_size: int, progress: Progress, is_exact: bool
) -> bytes:
    import sentencepiece

    names = " and ".join(map(str, sources))
    if not any(map(str.strip, sample)):
        raise SlmError(f"{names} holds no text to train a vocabulary on. Give other data.")
    progress("Training the tokenizer", 0, None)
    settings = _SETTINGS
    if not is_exact:
        settings = settings | {"hard_vocab_limit": False}
        # The characters of a large script come on top, or they would leave no pieces for words.
        characters = _count_common_characters(sample)
        vocab_size = max(vocab_size + characters // 256 * 256, MIN_SIZE + characters * 5 // 4)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=(line for excerpt in sample for line in _LINE.findall(excerpt)),
            model_writer=model,
            vocab_size=vocab_size,
            num_threads=usable_cpus(),
            minloglevel=2,
            **settings,
        )
    except (RuntimeError, ValueError) as error:
        setting = "--vocab-size (tokenizer.vocab_size in a recipe)"
        if most := re.search(r"value <= (\d+)", str(error)):
            cause = f"can fill at most {most[1]} pieces. Lower {setting} to that, or give more text"
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            cause = f"needs at least {least[1]} pieces for its characters. Raise {setting}"
        else:
            cause = f"was refused by SentencePiece ({error}). Give other data"
        raise SlmError(f"Cannot train a vocabulary of {vocab_size:,}: {names} {cause}.") from error
    return model.getvalue()


def _count_common_characters(sample: list[str]) -> int:
    """How many characters get a piece of their own: thousands, in Chinese."""
    codes = np.frombuffer("".join(sample).encode("utf-32-le"), np.uint32)
    covered = np.cumsum(np.sort(np.bincount(codes))[::-1]) / len(codes)
    return int(np.searchsorted(covered, _SETTINGS["character_coverage"])) + 1


def _sample(source: Source, budget: int, progress: Progress) -> list[str]:
    """About `budget` to twice `budget` characters, spread evenly over the files or from a stream's start."""
    reader = open_reader(source)
    most_read = budget if source.is_stream else _MAX_READ_CHARS
    if source.sample:
        most_read = min(most_read, 4 * source.sample.max_tokens)  # about the characters that will be used
    kept: list[str] = []
    size, stride, read = 0, 1, 0
    for index, excerpt in enumerate(_excerpts(reader)):
        read += len(excerpt)
        if index % stride == 0:
            kept.append(excerpt)
            size += len(excerpt)
            progress(
                "Sampling the text", *((read, budget) if source.is_stream else (reader.position, source.size))
            )
        if read >= most_read:
            break
        if size > 2 * budget:
            kept, stride = kept[::2], 2 * stride
            size = sum(map(len, kept))
    return kept


def _excerpts(reader: Reader) -> Iterator[str]:
    with closing(reader.read()) as records:
        for record in records:
            if isinstance(record, Chat):
                texts: Iterable[str] = record.texts()
            else:
                texts = [record] if isinstance(record, str) else record
            for text in texts:
                yield from (text[at : at + _EXCERPT_CHARS] for at in range(0, len(text), _EXCERPT_CHARS))
