"""Train a lossless SentencePiece BPE vocabulary on a source."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from slm_cli.data.cache import only_writer
from slm_cli.data.documents import Reader, open_reader
from slm_cli.data.prepare import check_files, prepared_tokenizer
from slm_cli.data.sources import Source, hash_values
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import atomic, cache_dir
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


def train_tokenizer(
    sources: Sequence[Source], vocab_size: int, progress: Progress = silent, *, is_exact: bool = True
) -> Tokenizer:
    """The same text and size always give the same vocabulary, which is cached.

    Unless `is_exact`, the size shrinks to what the text can fill, and grows for a large script.
    """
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
    key = hash_values([source.fingerprint(progress) for source in sources], vocab_size, is_exact, _SETTINGS)
    path = cache_dir() / "tokenizers" / f"{key}.model"
    if not path.exists():
        with only_writer(path):
            if not path.exists():  # unless another rank just wrote it
                model = _train(sources, vocab_size, progress, is_exact)
                with atomic(path) as draft:
                    draft.write_bytes(model)
    return load_tokenizer(path)


def _train(sources: Sequence[Source], vocab_size: int, progress: Progress, is_exact: bool) -> bytes:
    import sentencepiece

    budget = min(vocab_size * _SAMPLE_CHARS_PER_PIECE, _MAX_SAMPLE_CHARS) // len(sources)
    sample: list[str] = []
    for source in sources:
        check_files(source)
        sample += _sample(source, budget, progress)
        source.check_unchanged()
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
            texts = (
                record.texts()
                if isinstance(record, Chat)
                else [record]
                if isinstance(record, str)
                else record
            )
            for text in texts:
                yield from (text[at : at + _EXCERPT_CHARS] for at in range(0, len(text), _EXCERPT_CHARS))
