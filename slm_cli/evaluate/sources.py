"""Finds the text to score: the sources that a user names, or what a run held out."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slm_cli.data.prepare import prepare
from slm_cli.data.provenance import content_digests, held_out_corpora, read_provenance
from slm_cli.data.sources import Source
from slm_cli.decode.engine import Engine
from slm_cli.errors import UsageError
from slm_cli.evaluate.text import TextScores, evaluate_text
from slm_cli.files import user_path
from slm_cli.progress import Progress

log = logging.getLogger(__name__)


def evaluate_sources(
    engine: Engine,
    info: Mapping[str, Any],
    sources: Sequence[Source],
    context: int | None,
    max_tokens: int | None,
    progress: Progress,
) -> TextScores:
    """Of a dataset that is split, only the part that is set aside is scored. `info` is the checkpoint's."""
    corpora, is_trained_on = [], False
    for source in [source.for_scoring for source in sources]:
        prepared = prepare(source, engine.tokenizer, max_tokens=max_tokens, progress=progress)
        corpus = prepared.held_out or prepared
        split = "validation" if prepared.held_out else source.split
        part = "" if split == "train" else f"the {split} files of "
        if max_tokens and len(corpus) > max_tokens:
            part = f"the first {max_tokens:,} tokens of {part}"
        log.info(f"Scoring {part}{source}: {corpus.summary}.")
        if set(content_digests(source, corpus)) & set(info.get("trained_on", ())):
            is_trained_on = True
            log.warning(
                f"The model was trained on {source}, so this is a training loss, and flatters it. "
                "Give its run folder without --data to score the text that the run held out."
            )
        corpora.append(corpus)
    scores = evaluate_text(engine, corpora, context, max_tokens, progress)
    return replace(scores, training_data=is_trained_on)


def evaluate_held_out(
    engine: Engine,
    info: Mapping[str, Any],
    ckpt: str,
    context: int | None,
    max_tokens: int | None,
    progress: Progress,
) -> TextScores:
    """The windows are cut as the run cut them, so that the loss compares with its validation loss."""
    folder, provenance = find_run(ckpt)
    # A file that merely lies in a run folder may be any model.
    if not provenance["digest"].startswith(info.get("identity", {}).get("data", "-")):
        raise _not_a_run(ckpt)
    corpora = held_out_corpora(folder, provenance, engine.tokenizer, progress)
    log.info(f"Scoring the {sum(map(len, corpora)):,} tokens that the run held out.")
    context = provenance["block_size"] if context is None else context
    repeat_bos = "window_bos" in provenance["decisions"]
    return evaluate_text(engine, corpora, context, max_tokens, progress, repeat_bos=repeat_bos)


def find_run(ckpt: str) -> tuple[Path, dict[str, Any]]:
    """The run folder that a checkpoint is or lies in, and that run's record of its data."""
    path = user_path(ckpt)
    folder = path.parent if path.is_file() else path
    if not (provenance := read_provenance(folder)):
        raise _not_a_run(ckpt)
    return folder, provenance


def _not_a_run(ckpt: str) -> UsageError:
    return UsageError(
        f"{ckpt} is not a run that records what it held out. "
        "Give either --data SRC, to score text, or --choices FILE, to score answers."
    )
