"""Loss on a corpus, in windows that do not overlap. Every token but the first is scored once."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from slm_cli.arch.config import IGNORED
from slm_cli.data.corpus import Corpus
from slm_cli.data.windows import TextWindows
from slm_cli.decode.engine import Engine
from slm_cli.errors import SlmError
from slm_cli.evaluate.scoring import UNSCORED, Passage, context_length, score, standard_error
from slm_cli.progress import Progress, silent

log = logging.getLogger(__name__)

Window = tuple[np.ndarray, np.ndarray]  # inputs, and what follows each or UNSCORED


@dataclass(frozen=True)
class TextScores:
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float  # over the bytes that the scored tokens spell
    top1_accuracy: float
    top1_accuracy_stderr: float
    top5_accuracy: float
    top5_accuracy_stderr: float
    tokens: int
    context: int
    replies_only: bool
    training_data: bool = False  # whether the model is known to have trained on some of it

    def __repr__(self) -> str:
        return (
            f"<TextScores loss {self.loss:.4f}, perplexity {self.perplexity:,.2f}, "
            f"bits_per_byte {self.bits_per_byte:.4f}, on {self.tokens:,} tokens>"
        )


def evaluate_text(
    engine: Engine,
    corpora: Sequence[Corpus],
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Progress = silent,
    *,
    repeat_bos: bool = True,
) -> TextScores:
    """Score the first `max_tokens` tokens of each corpus. Of conversations, only the replies count.

    With `repeat_bos`, every window of a text starts with BOS if the model's texts do.
    """
    backend = engine.backend
    sizes = [min(len(corpus), max_tokens or len(corpus)) for corpus in corpora]
    replies_only = all(corpus.is_chat for corpus in corpora)
    context = context_length(backend.config, context)
    typical = min(context, 64) if any(corpus.has_sequences for corpus in corpora) else context
    slots = min(backend.capacity(context), math.ceil(backend.step_tokens / typical))
    occurrences = np.zeros(engine.vocab, np.int64)
    bos = engine.tokenizer.window_bos if repeat_bos else None

    def windows() -> Iterator[Window]:
        for corpus, size in zip(corpora, sizes, strict=True):
            if corpus.has_sequences:
                yield from _sequence_windows(corpus, size, context)
            else:
                yield from _text_windows(corpus, size, context, bos)

    def passages() -> Iterator[Passage]:
        done = 0
        for index, (inputs, targets) in enumerate(windows()):
            progress("Evaluating", min(done, sum(sizes)), sum(sizes))
            done += len(inputs)
            np.add.at(occurrences, targets[targets != UNSCORED], 1)
            yield Passage(index % slots, 0, inputs, targets)

    nats, top1, top5 = 0.0, 0, 0
    with engine.borrow_backend():
        for rows in score(backend, engine.vocab, passages()):
            logprobs, ranks = rows.T
            nats -= float(logprobs.sum())
            top1 += int((ranks < 1).sum())
            top5 += int((ranks < 5).sum())
    tokens = int(occurrences.sum())
    if not tokens:
        needed = "a reply that starts within the context" if replies_only else "at least 2 tokens"
        summary = "; ".join(corpus.summary for corpus in corpora)
        raise SlmError(f"The data ({summary}) has nothing to score: it needs {needed}.")
    seen = np.flatnonzero(occurrences).tolist()
    text_bytes = sum(int(occurrences[token]) * len(engine.tokenizer.token_bytes(token)) for token in seen)
    return TextScores(
        loss=nats / tokens,
        perplexity=math.exp(min(nats / tokens, 709)),  # any more overflows
        bits_per_byte=nats / math.log(2) / max(1, text_bytes),
        top1_accuracy=top1 / tokens,
        top1_accuracy_stderr=standard_error(top1 / tokens, tokens),
        top5_accuracy=top5 / tokens,
        top5_accuracy_stderr=standard_error(top5 / tokens, tokens),
        tokens=tokens,
        context=context,
        replies_only=replies_only,
    )


def _text_windows(corpus: Corpus, size: int, context: int, bos: int | None) -> Iterator[Window]:
    """Those that training would take, without their padding."""
    windows = TextWindows(corpus, 0, size, context, bos)
    for index in range(len(windows)):
        (inputs,), (targets,), _ = windows.take([index])
        length = np.flatnonzero(targets != IGNORED)[-1] + 1
        yield inputs[:length], np.where(targets == IGNORED, UNSCORED, targets)[:length]


def _sequence_windows(corpus: Corpus, size: int, context: int) -> Iterator[Window]:
    """No sequence sees another. A conversation is cut at the context, as it is in training."""
    cut = skipped = 0
    for whole, counted in corpus.sequences():
        if size <= 0:
            break
        ids, size = whole[:size].astype(np.int64), size - len(whole)
        if corpus.is_chat and len(ids) > context + 1:
            ids, cut = ids[: context + 1], cut + 1
            if not counted[1 : context + 1].any():
                skipped += 1
                continue
        labels = np.where(counted[: len(ids)], ids, UNSCORED)
        for start in range(0, len(ids) - 1, context):
            yield ids[:-1][start : start + context], labels[1:][start : start + context]
    if cut:
        log.warning(
            f"Cut {cut:,} conversations at the context of {context:,} tokens; "
            f"{skipped:,} of them had no reply left and were skipped."
        )
