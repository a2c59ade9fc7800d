"""A source to a Corpus, tokenised at most once for the same content."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from slm_cli.data.conversations import chat_tokenizer, template_of
from slm_cli.data.corpus import ARRAYS, FORMAT_VERSION, VOCABULARY, Corpus, open_folder, write_manifest
from slm_cli.data.documents import open_reader
from slm_cli.data.encoding import write_arrays
from slm_cli.data.sources import MANIFEST, Source, hash_values
from slm_cli.data.token_files import copy_token_files, open_token_files, token_files_tokenizer
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import atomic, cache_dir, clear_partials, user_path
from slm_cli.progress import Progress, silent
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_OWN_FILES = {MANIFEST, VOCABULARY, *ARRAYS, ".DS_Store"}


def prepare(
    source: Source,
    tokenizer: Tokenizer,
    *,
    out: Path | None = None,
    max_tokens: int | None = None,
    progress: Progress = silent,
) -> Corpus:
    """The tokens of `source`, kept in `out` or the cache. With `max_tokens`, at least so many if it has them.

    The corpus of conversations has the tokenizer with the chat template that was used.
    """
    if source.is_prepared:
        if out:
            raise UsageError(f"{source} is already prepared. Train on it as it is, with --data {source}.")
        return _bind(open_folder(source.path, verify=True)[0], tokenizer)
    if source.is_token_files and not out:
        return open_token_files(source, tokenizer, progress)

    settings = (tokenizer.digest, tokenizer.bos_id, tokenizer.eos_id, template_of(tokenizer))
    key = hash_values(FORMAT_VERSION, source.fingerprint(progress), settings)
    folder = user_path(out).resolve() if out else cache_dir() / "data" / key
    if (corpus := _reusable(folder, key, max_tokens)) is None:
        with only_writer(folder):
            if (corpus := _reusable(folder, key, max_tokens)) is None:  # unless another rank just wrote it
                _write(folder, key, source, tokenizer, max_tokens, progress)
                corpus = open_folder(folder)[0]
    return _bind(corpus, tokenizer)


def prepared_tokenizer(source: Source) -> Tokenizer | None:
    """The tokenizer that already tokenised data brings with it."""
    if source.is_prepared:
        return open_folder(source.path)[0].tokenizer
    return token_files_tokenizer(source) if source.is_token_files else None


@contextmanager
def only_writer(path: Path) -> Iterator[None]:
    """Wait for any other process that is making `path`, and clear what killed ones left."""
    from filelock import FileLock, Timeout

    (cache_dir() / "locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(cache_dir() / "locks" / hash_values(path))
    try:
        lock.acquire(timeout=5)
    except Timeout:
        log.info("Waiting for another process that is preparing the same data.")
        lock.acquire()
    try:
        clear_partials(path)
        yield
    finally:
        lock.release()


def _reusable(folder: Path, key: str, max_tokens: int | None) -> Corpus | None:
    with suppress(SlmError):
        corpus, found = open_folder(folder, verify=True)
        if found == key and (corpus.is_complete or (max_tokens is not None and len(corpus) >= max_tokens)):
            return corpus
    return None


def _write(
    folder: Path, key: str, source: Source, tokenizer: Tokenizer, max_tokens: int | None, progress: Progress
) -> None:
    old = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    if folder.is_file() or (old and not (MANIFEST in old and _OWN_FILES.issuperset(old))):
        raise SlmError(f"{folder} holds files that slm prepare did not write. Choose a new or empty folder.")
    reader = open_reader(source)
    with atomic(folder) as draft:
        draft.mkdir()
        if source.is_token_files:
            is_complete = copy_token_files(draft, source, tokenizer, max_tokens, progress)
        else:
            is_complete = write_arrays(draft, reader, tokenizer, max_tokens, progress)
        if not any(path.stat().st_size for path in draft.iterdir()):
            found = (
                f"{reader.counts['no_reply']:,} conversations without a reply"
                if reader.is_chat
                else "no text"
            )
            raise SlmError(f"{source} holds {found}: found 0 tokens to learn from. Give other data.")
        if reader.is_chat:
            tokenizer = tokenizer.with_settings(chat_template=template_of(tokenizer))
        facts = {"is_chat": bool(reader.is_chat), "is_complete": is_complete, "counts": dict(reader.counts)}
        write_manifest(draft, tokenizer, source=str(source), key=key, **facts)
        if old:  # moved, not deleted file by file, so that a kill leaves no folder that is half of one
            folder.rename(draft.with_name(draft.name + ".old"))


def _bind(corpus: Corpus, tokenizer: Tokenizer) -> Corpus:
    """Give `corpus` the caller's tokenizer, which must be the one that made it."""
    theirs = corpus.tokenizer
    if theirs.digest != tokenizer.digest:
        raise SlmError(
            f"{corpus.folder} was prepared with the vocabulary {theirs}, not with {tokenizer}. "
            "Choose that one (--tokenizer, or tokenizer.kind in a recipe), or give the text itself."
        )
    if corpus.is_chat:
        tokenizer = chat_tokenizer(corpus, tokenizer)
    return replace(corpus, tokenizer=tokenizer)
