"""Token files written by other tools: headerless (nanoGPT, llama2.c, CyberSLM) or with llm.c's header."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from slm_cli.data.corpus import TOKENS, Corpus, id_type, map_array
from slm_cli.data.sources import Source, hash_files
from slm_cli.errors import SlmError, UsageError
from slm_cli.progress import Progress
from slm_cli.text.tokenizer import Ids, Tokenizer
from slm_cli.text.vocabularies import load_tokenizer

log = logging.getLogger(__name__)

_HEADER_BYTES = 1024
_STEP = 1 << 24
_VERSION_BY_MAGIC = {20240520: 1, 20240801: 7}
_VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation)(?![a-z])", re.IGNORECASE)


def open_token_files(source: Source, tokenizer: Tokenizer, progress: Progress) -> Corpus:
    """Files named `val` are held out from the others. Where some are named `train`, only those train."""
    theirs = token_files_tokenizer(source)
    if theirs and theirs.digest != tokenizer.digest:
        meta = source.files[0].with_name("meta.pkl")
        raise SlmError(
            f"{source} was made with the vocabulary in {meta}, not with {tokenizer}. "
            f"Give --tokenizer {meta} (tokenizer.path in a recipe)."
        )
    val = [path for path in source.files if _VALIDATION_NAME.search(path.name)]
    rest = [path for path in source.files if path not in val]
    train = [path for path in rest if "train" in path.name.lower()] or rest
    if not train:
        return _corpus(source.files, tokenizer, progress)
    if others := sorted(path.name for path in {*source.files} - {*train, *val}):
        log.info("Leaving out %s, named neither train nor val.", ", ".join(others))
    held_out = _corpus(val, tokenizer, progress) if val else None
    return replace(_corpus(train, tokenizer, progress), held_out=held_out)


def copy_token_files(
    folder: Path, source: Source, tokenizer: Tokenizer, max_tokens: int | None, progress: Progress
) -> bool:
    """Join the files in a prepared folder, which binds them to their tokenizer. True if all was copied."""
    corpus = open_token_files(source, tokenizer, progress)
    if corpus.held_out:
        raise UsageError(
            f"{source} is already tokenised and split. Train on it as it is, with --data {source}."
        )
    total = min(len(corpus), max_tokens or len(corpus))
    with (folder / TOKENS).open("wb") as file:
        for start in range(0, total, _STEP):
            file.write(corpus.read(start, min(start + _STEP, total)).astype(id_type(tokenizer)).data)
    return total == len(corpus)


def token_files_tokenizer(source: Source) -> Tokenizer | None:
    """The characters that nanoGPT lists beside its token files."""
    meta = source.files[0].with_name("meta.pkl")
    return load_tokenizer(meta) if meta.is_file() else None


def _corpus(paths: list[Path], tokenizer: Tokenizer, progress: Progress) -> Corpus:
    size = sum(path.stat().st_size for path in paths)
    return Corpus([_open(path, tokenizer) for path in paths], tokenizer, hash_files(paths, progress, size))


def _open(path: Path, tokenizer: Tokenizer) -> Ids:
    size, offset, dtype = path.stat().st_size, 0, id_type(tokenizer)
    magic, version, count = [*np.fromfile(path, "<i4", 3).tolist(), 0, 0, 0][:3]
    if magic in _VERSION_BY_MAGIC:
        if version != _VERSION_BY_MAGIC[magic]:
            raise SlmError(
                f"{path} has version {version} of llm.c's header, which is unknown. Give its text."
            )
        if size - _HEADER_BYTES not in (2 * count, 4 * count):
            raise SlmError(f"{path} should hold {count:,} tokens but has {size:,} bytes. Fetch it again.")
        offset, dtype = _HEADER_BYTES, np.dtype("<u2" if size - _HEADER_BYTES == 2 * count else "<u4")
    if size <= offset or size % dtype.itemsize:
        raise SlmError(
            f"{path} has {size:,} bytes, which is not a run of {8 * dtype.itemsize}-bit ids. "
            "It is cut short or is no token file: make it again."
        )
    for start in range(offset, size, _STEP):  # read, not mapped, so that the check leaves nothing in memory
        ids = np.fromfile(path, dtype, _STEP // dtype.itemsize, offset=start)
        if (largest := int(ids.max())) >= tokenizer.size:
            raise SlmError(
                f"{path} holds the id {largest:,}, past the vocabulary {tokenizer}. "
                "Choose the tokenizer that the file was made with."
            )
        if start == 0 and len(ids) >= 64 and _has_zero_halves(ids):
            raise SlmError(
                f"Every second id in {path} is 0, so its ids are wider than {8 * dtype.itemsize} bits. "
                f"Save them as {dtype.name}."
            )
    return map_array(path, dtype, offset)


def _has_zero_halves(ids: Ids) -> bool:
    return bool(np.count_nonzero(ids[::2]) > len(ids) // 4 and not ids[1::2].any())
