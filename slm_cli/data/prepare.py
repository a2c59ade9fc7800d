"""A source to a Corpus, tokenised at most once for the same content."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from slm_cli.data.cache import data_folder, make_once, mark_in_use
from slm_cli.data.conversations import chat_tokenizer, template_of
from slm_cli.data.corpus import (
    FORMAT_VERSION,
    TOKENS,
    VALIDATION,
    Corpus,
    Framing,
    Prepared,
    id_type,
    open_folder,
    write_manifest,
)
from slm_cli.data.documents import open_reader
from slm_cli.data.download import download, find_download
from slm_cli.data.encoding import write_arrays
from slm_cli.data.folders import check_not_empty, finish_folder, has_enough, holds_prepared_data
from slm_cli.data.sources import Source, hash_values
from slm_cli.data.token_files import copy_token_files, open_token_files, token_files_tokenizer
from slm_cli.data.version1.cache import cache_key as version1_key
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import atomic, user_path
from slm_cli.progress import Progress, silent
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def prepare(
    source: Source,
    tokenizer: Tokenizer,
    *,
    out: Path | None = None,
    max_tokens: int | None = None,
    progress: Progress = silent,
) -> Corpus:
    """The tokens of `source`, kept in `out` or the cache. The cache may hold more than `max_tokens`.

    The corpus of conversations has the tokenizer with the chat template that was used.
    """
    if source.as_pairs and (source.is_prepared or source.is_token_files):
        raise SlmError(f"{source} holds tokens, without rejected replies. Give DPO the rows themselves.")
    if source.is_prepared:
        if out:
            raise UsageError(f"{source} is already prepared. Train on it as it is, with --data {source}.")
        return _open_prepared(source, tokenizer)
    if source.is_token_files and not out:
        return replace(open_token_files(source, tokenizer, progress), left_out=source.left_out)

    if out:
        key, folder = _key(source, tokenizer, progress), user_path(out).resolve()
    else:
        folder = cache_folder(source, tokenizer, progress)
        key = folder.name
    if source.is_stream:
        make = partial(download, folder, key, source, tokenizer, max_tokens, progress)
    else:
        write = partial(
            _write, key=key, source=source, tokenizer=tokenizer, max_tokens=max_tokens, progress=progress
        )
        make = partial(_write_atomically, folder, write)
    prepared = made_once(folder, key, max_tokens, make)
    if out and max_tokens and len(prepared.corpus) > max_tokens and prepared.max_tokens != max_tokens:
        raise SlmError(
            f"{out} already holds {len(prepared.corpus):,} tokens of this data, more than --max-tokens "
            f"{max_tokens:,}. Use them as they are, or choose another --out."
        )
    return replace(_bind(prepared.corpus, tokenizer), left_out=source.left_out)


def cache_folder(source: Source, tokenizer: Tokenizer, progress: Progress = silent) -> Path:
    """A hub dataset goes by its name, unless a run needs another commit than the one cached under it."""
    folder = data_folder(_key(source, tokenizer, progress))
    if source.commit:
        cached = find_download(folder, folder.name)
        if not cached or cached.commit != source.commit:
            return data_folder(hash_values(folder.name, source.commit))
    return folder


def prepared_tokenizer(source: Source) -> Tokenizer | None:
    """The tokenizer that already tokenised data brings with it."""
    if source.is_prepared:
        return open_folder(source.path).corpus.tokenizer
    return token_files_tokenizer(source) if source.is_token_files else None


def check_files(source: Source) -> None:
    """Name every unreadable file of a folder at once, before the long work of tokenising begins."""
    parts = [part for part in (source, source.validation) if part]
    total = sum(len(part.files) for part in parts)
    if total < 2 or source.is_token_files or source.version == 1:
        return
    problems = {}
    for part in parts:
        for path, state in part.file_states().items():
            try:
                if not state.is_ascii or part.open(path).format != "text":
                    _try_reading(part, path, decode=not state.is_ascii)
            except SlmError as error:
                problems[path] = str(error)
    if problems:
        causes = "".join(f"\n  {problem}" for problem in problems.values())
        count = f"{len(problems):,} of the {total:,} files in {source}"
        if len(problems) == total:
            raise SlmError(f"{count} cannot be read:{causes}")
        raise SlmError(
            f"{count} cannot be read:{causes}\n"
            f"To go on with the other files, add: {source.exclude_options(list(problems))}"
        )


def _try_reading(source: Source, path: Path, decode: bool) -> None:
    """Read a file's first record and, unless that means unpacking all of it twice, check its encoding."""
    alone = Source(str(path), source.text_field, source.encoding, source.version)
    reader = open_reader(alone)
    reader.has_noted_format = True  # the real pass says so, once
    with closing(reader.read()) as records:
        next(records, None)
    file = source.open(path)
    if decode and not file.is_compressed and file.format != "parquet":
        for _ in file.blocks():
            pass


def _key(source: Source, tokenizer: Tokenizer, progress: Progress) -> str:
    """Everything that the tokens depend on. The versions keep what older rules made from being reused."""
    if source.version == 1:
        return version1_key(source, tokenizer, progress)
    content = [part.fingerprint(progress) for part in (source, source.validation) if part]
    settings = tokenizer.describe() | {"chat_template": template_of(tokenizer)}
    if source.as_pairs:
        content.append("pairs")
    return hash_values(FORMAT_VERSION, source.version, content, settings)


def made_once(folder: Path, key: str, max_tokens: int | None, make: Callable[[], None]) -> Prepared:
    """What `folder` holds, after `make` has been called if it held something else or too little."""

    def reusable() -> Prepared | None:
        with suppress(SlmError):
            found = open_folder(folder)
            if found.key == key and has_enough(found.corpus, max_tokens):
                return open_folder(folder, verify=True)
        return None

    mark_in_use(folder)
    return make_once(folder, reusable, make) or open_folder(folder)


def _write_atomically(folder: Path, write: Callable[[Path], None]) -> None:
    is_replaced = holds_prepared_data(folder)
    with atomic(folder) as draft:
        write(draft)
        if is_replaced:  # moved, not deleted file by file, so that a kill leaves no half of a folder
            folder.rename(draft.with_name(draft.name + ".old"))


def _write(
    folder: Path, key: str, source: Source, tokenizer: Tokenizer, max_tokens: int | None, progress: Progress
) -> None:
    folder.mkdir()
    check_files(source)
    if validation := source.validation:
        _write(folder / VALIDATION, key, validation, tokenizer, None, progress)
    reader = open_reader(source)
    if source.is_token_files:
        is_complete = copy_token_files(folder, source, tokenizer, max_tokens, progress)
    else:
        is_complete = write_arrays(folder, reader, tokenizer, max_tokens, progress)
    source.check_unchanged()
    check_not_empty(folder, reader)
    if validation and open_folder(folder / VALIDATION).corpus.is_chat != bool(reader.is_chat):
        raise SlmError(
            f"Only one of {source.files[0]} and {validation.files[0]} holds conversations. Give two of a "
            f"kind, or leave the validation files out with {source.exclude_options(validation.files)}."
        )
    finish_folder(
        folder, reader, tokenizer, reader.counts, key=key, max_tokens=max_tokens, is_complete=is_complete
    )


def _open_prepared(source: Source, tokenizer: Tokenizer) -> Corpus:
    mark_in_use(source.path)
    prepared = open_folder(source.path, verify=True)
    corpus = _bind(prepared.corpus, tokenizer)
    if source.version == 1:
        return corpus
    if corpus.is_chat and prepared.version == 1:
        log.warning(
            "%s was prepared by slm 0.1.0, which left out tools, reasoning and some replies. "
            "If the conversations have any, run slm prepare on them again.",
            source,
        )
    if corpus.has_sequences or prepared.framing == Framing.of(tokenizer):
        return corpus
    key = hash_values(FORMAT_VERSION, prepared.key, corpus.digest, Framing.of(tokenizer))
    write = partial(_write_reframed, key=key, corpus=corpus, old=prepared.framing)
    folder = data_folder(key)
    return _bind(made_once(folder, key, None, partial(_write_atomically, folder, write)).corpus, tokenizer)


def _write_reframed(folder: Path, key: str, corpus: Corpus, old: Framing) -> None:
    """The same documents, framed for a model that starts or ends them otherwise than the folder does."""
    folder.mkdir()
    if corpus.held_out:
        _write_reframed(folder / VALIDATION, key, corpus.held_out, old)
    new, dtype = Framing.of(corpus.tokenizer), id_type(corpus.tokenizer)
    with (folder / TOKENS).open("wb") as file:
        file.write(np.array(new.start, dtype).data)
        for ids in corpus.select([(len(old.start), len(corpus))]).blocks():
            # A separator's first id marks the place. Its second is BOS, which occurs nowhere else.
            is_text = ~np.isin(ids, old.separator)
            places = np.cumsum(is_text)[np.isin(ids, old.separator[:1])]
            separators = np.tile(np.array(new.separator, dtype), len(places))
            file.write(np.insert(ids[is_text], np.repeat(places, len(new.separator)), separators).data)
    facts = {"is_chat": False, "is_complete": True, "counts": corpus.counts, "max_tokens": None}
    write_manifest(folder, corpus.tokenizer, source=str(corpus.folder), key=key, framing=new, **facts)


def _bind(corpus: Corpus, tokenizer: Tokenizer) -> Corpus:
    """Give `corpus` the caller's tokenizer, which must be the one that made it."""
    theirs = corpus.tokenizer
    if theirs.digest != tokenizer.digest or theirs.size > tokenizer.size:
        raise SlmError(
            f"{corpus.folder} was prepared with the vocabulary {theirs}, not with {tokenizer}. "
            "Choose that one (--tokenizer, or tokenizer.kind in a recipe), or give the text itself."
        )
    held_out = _bind(corpus.held_out, tokenizer) if corpus.held_out else None
    if corpus.is_chat:
        tokenizer = chat_tokenizer(corpus, tokenizer)
    return replace(corpus, tokenizer=tokenizer, held_out=held_out)
