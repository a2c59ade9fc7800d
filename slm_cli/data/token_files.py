"""Token files written by other tools: headerless (nanoGPT, llama2.c, CyberSLM) or with llm.c's header."""

from pathlib import Path

import numpy as np

from slm_cli.data.corpus import TOKENS, Corpus, id_type, map_array
from slm_cli.data.sources import Source, hash_files
from slm_cli.errors import SlmError
from slm_cli.progress import Progress
from slm_cli.text.tokenizer import Ids, Tokenizer
from slm_cli.text.vocabularies import load_tokenizer

_HEADER_BYTES = 1024
_STEP = 1 << 24
_VERSION_BY_MAGIC = {20240520: 1, 20240801: 7}


def open_token_files(source: Source, tokenizer: Tokenizer, progress: Progress) -> Corpus:
    """The files where they lie. Nothing is copied."""
    theirs = token_files_tokenizer(source)
    if theirs and theirs.digest != tokenizer.digest:
        meta = source.files[0].with_name("meta.pkl")
        raise SlmError(
            f"{source} was made with the vocabulary in {meta}, not with {tokenizer}. "
            f"Give --tokenizer {meta} (tokenizer.path in a recipe)."
        )
    shards = [_open(path, tokenizer) for path in source.files]
    held_out = (
        open_token_files(validation, tokenizer, progress) if (validation := source.validation) else None
    )
    return Corpus(shards, tokenizer, hash_files(source.files, progress, source.size), held_out=held_out)


def copy_token_files(
    folder: Path, source: Source, tokenizer: Tokenizer, max_tokens: int | None, progress: Progress
) -> bool:
    """Join the files in a prepared folder, which binds them to their tokenizer. True if all was copied."""
    corpus = open_token_files(source, tokenizer, progress)
    wanted = corpus.select([(0, max_tokens or len(corpus))])
    with (folder / TOKENS).open("wb") as file:
        for ids in wanted.blocks():
            file.write(ids.astype(id_type(tokenizer)).data)
    return len(wanted) == len(corpus)


def token_files_tokenizer(source: Source) -> Tokenizer | None:
    """The characters that nanoGPT lists beside its token files."""
    meta = source.files[0].with_name("meta.pkl")
    return load_tokenizer(meta) if meta.is_file() else None


def _open(path: Path, tokenizer: Tokenizer) -> Ids:
    size, offset, dtype = path.stat().st_size, 0, id_type(tokenizer)
    header = np.fromfile(path, "<i4", 3).tolist()
    magic, version, count = header + [0] * (3 - len(header))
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
