"""Checking and finishing a prepared folder, whether its tokens come from files or from a download."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.data.conversations import template_of
from slm_cli.data.corpus import (
    ARRAYS,
    BLOCK_TOKENS,
    TARGETS,
    TOKENS,
    VALIDATION,
    VOCABULARY,
    Corpus,
    Framing,
    id_type,
    write_manifest,
)
from slm_cli.data.documents import REMARKS, Reader
from slm_cli.data.encoding import SEQUENCE_GROUP
from slm_cli.data.listing import MANIFEST
from slm_cli.data.sources import Source
from slm_cli.errors import SlmError
from slm_cli.files import is_draft
from slm_cli.text.tokenizer import Tokenizer

MAX_UNKNOWN_SHARE = 0.05
"""A model predicts the unknown token easily, so with more of it the loss no longer measures the text."""

_OWN_FILES = {MANIFEST, VOCABULARY, *ARRAYS, ".DS_Store"}


def has_enough(corpus: Corpus, max_tokens: int | None) -> bool:
    """Whether `corpus` holds all that reading up to `max_tokens` would give."""
    if corpus.is_complete or not max_tokens or len(corpus) < max_tokens:
        return corpus.is_complete
    if corpus.bookmark and corpus.has_sequences:  # a download may have stopped inside the last group
        head = corpus.head(max_tokens, SEQUENCE_GROUP)
        return bool((head.conversation_numbers[-1] + 1) % SEQUENCE_GROUP == 0)
    return True


def holds_only_own_files(folder: Path) -> bool:
    """Whether `folder` can be deleted without the loss of anything that slm did not write."""
    paths = [*folder.glob("*"), *folder.glob(f"{VALIDATION}/*")]
    return not folder.is_file() and all(
        is_draft(path) or (path == folder / VALIDATION if path.is_dir() else path.name in _OWN_FILES)
        for path in paths
    )


def holds_prepared_data(folder: Path) -> bool:
    """False for an empty or absent folder. Anything else in the way is refused."""
    has_files = any(folder.glob("*"))
    if not holds_only_own_files(folder) or (has_files and not (folder / MANIFEST).exists()):
        raise SlmError(f"{folder} holds files that slm prepare did not write. Choose a new or empty folder.")
    return has_files


def remove_prepared_data(folder: Path) -> None:
    """The manifest goes last, so that what an interruption leaves is still known for prepared data."""
    for path in sorted(folder.glob("*"), key=lambda path: path.name == MANIFEST):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    with suppress(FileNotFoundError):
        folder.rmdir()


def check_not_empty(folder: Path, reader: Reader) -> None:
    if not any(path.is_file() and path.stat().st_size for path in folder.iterdir()):
        source, counts = reader.source, reader.counts
        name = source.files[0] if len(source.files) == 1 else source
        skipped = [words.format(counts[key]) for key, words in REMARKS.items() if counts[key]]
        causes = f" ({'; '.join(skipped)})" if skipped else ""
        raise SlmError(f"{name} holds nothing to learn from: found 0 tokens{causes}. Give other data.")


def finish_folder(
    folder: Path,
    reader: Reader,
    tokenizer: Tokenizer,
    counts: Mapping[str, int],
    refuses_unknown: bool = True,
    **facts: Any,
) -> None:
    """Write the manifest for the arrays that are there."""
    source, counts = reader.source, dict(counts)
    if source.version > 1 and (unknown := _count_unknown(folder, source, tokenizer, refuses_unknown)):
        counts["unknown"] = unknown
    if reader.is_chat:
        tokenizer = tokenizer.with_settings(chat_template=template_of(tokenizer))
    write_manifest(
        folder,
        tokenizer,
        source=str(source),
        framing=Framing.of(tokenizer, source.version),
        is_chat=bool(reader.is_chat),
        counts=counts,
        **facts,
    )


def _count_unknown(folder: Path, source: Source, tokenizer: Tokenizer, refuses: bool) -> int:
    """How often the vocabulary had no token for the text. Too often is refused, in all or in replies."""
    if tokenizer.unk_id in (None, tokenizer.eos_id, tokenizer.bos_id):
        return 0
    unknown = total = unknown_in_replies = total_in_replies = 0
    with (folder / TOKENS).open("rb") as file:
        while len(ids := np.fromfile(file, id_type(tokenizer), BLOCK_TOKENS)):
            is_unknown = ids == tokenizer.unk_id
            if (folder / TARGETS).exists():
                is_reply = np.fromfile(folder / TARGETS, np.bool_, len(ids), offset=total)
                unknown_in_replies += int(np.count_nonzero(is_unknown & is_reply))
                total_in_replies += int(np.count_nonzero(is_reply))
            unknown += int(np.count_nonzero(is_unknown))
            total += len(ids)
    shares = {"tokens": unknown / total, "replies' tokens": unknown_in_replies / max(total_in_replies, 1)}
    for what, share in shares.items():
        if refuses and share > MAX_UNKNOWN_SHARE:
            raise SlmError(
                f"The vocabulary {tokenizer} cannot spell the text of {source}: {share:.0%} of its {what} "
                "are the unknown token, <unk>. Use a model or a --tokenizer that covers this script; "
                "bytes, gpt2 and those of slm train-tokenizer cover all."
            )
    return unknown
