"""The data that a run asks for, and reading as much of it as the run needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from slm_cli.data.corpus import Corpus
from slm_cli.data.encoding import SEQUENCE_GROUP
from slm_cli.data.folders import has_enough
from slm_cli.data.growing import can_grow, start_tokens
from slm_cli.data.parts import MAX_HELD_OUT_TOKENS
from slm_cli.data.prepare import prepare
from slm_cli.data.sources import Source
from slm_cli.data.windows import STREAM_GROUP
from slm_cli.errors import SlmError, UsageError
from slm_cli.progress import Progress
from slm_cli.text.tokenizer import Tokenizer

Decisions = dict[str, Any]
"""What a run settles when it begins. A resume passes it back, and so keeps its split, mixture and commits.

Checkpoints hold these, and people share checkpoints, so they name no file or dataset.

extents   for each source, how many of its first tokens the held-out sample is drawn from, or None for all
quotas    each source's share of the windows
commits   by `Source.name_digest`, each hub dataset's commit, or None if the cache did not record it
window_bos   the token that opens each window of text, if any
max_length, requested_block_size   for a run whose conversations decide its block size
"""


@dataclass(frozen=True)
class DataSpec:
    sources: tuple[Source, ...]
    val_source: Source | None = None
    val_fraction: float | None = None
    """How much to hold out of a source without validation files: None picks a size, and 0 holds none."""
    weights: tuple[float, ...] | None = None
    """Each source's share of the tokens. Without them, shares follow size."""

    def __post_init__(self) -> None:
        if self.val_fraction is not None and not 0 <= self.val_fraction < 1:
            raise UsageError(f"data.val_fraction must be at least 0 and below 1, not {self.val_fraction}.")
        if self.weights and len(self.weights) != len(self.sources):
            raise UsageError(
                f"data.weights has {len(self.weights)} numbers for {len(self.sources)} sources. "
                "Give one for each --data, in the same order."
            )
        names = list(map(str, self.sources))
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"{repeated} is given twice. To train on more of it, set data.weights.")

    @classmethod
    def of(cls, sources: Sequence[Source], val_source: Source | None = None, **settings: Any) -> "DataSpec":
        """With the files of `val_source` taken out of the sources that also hold them."""
        if val_source and val_source.version > 1:
            val_source = val_source.for_scoring
            reserved = frozenset(path.resolve() for path in val_source.files)
            sources = [replace(source, reserved=reserved) for source in sources]
            address = val_source.address
            if address and any(each.address and each.address.has_same_rows(address) for each in sources):
                raise SlmError(
                    f"data.val_source names the split of {val_source} that the run trains on. Name another, "
                    "as in hf:NAME:CONFIG:validation, or remove the setting to hold out a part."
                )
        return cls(tuple(sources), val_source, **settings)

    def resuming(self, decisions: Decisions | None) -> tuple["DataSpec", Decisions]:
        """With its hub datasets at the run's commits, and a copy of the decisions that apply."""
        decisions = dict(decisions or {})
        if len(decisions.get("extents", self.sources)) != len(self.sources):
            return self, {}  # they are another run's, as the digest will show
        commits = decisions.get("commits", {})

        def pinned(source: Source) -> Source:
            if not (source.is_stream and commits):
                return source
            if source.name_digest not in commits:  # two revisions may begin with the same tokens
                raise SlmError(
                    f"This run began on another dataset or revision than {source}. "
                    "Undo the change to resume it, or choose another --out."
                )
            return replace(source, commit=commits[source.name_digest])

        sources, val_source = tuple(map(pinned, self.sources)), self.val_source and pinned(self.val_source)
        return replace(self, sources=sources, val_source=val_source), decisions


class Limit(NamedTuple):
    """How far a run reads a source, in tokens."""

    needed: int | None
    """None is to its end."""
    start: int | None
    """With so many the run may start, if it need not wait for all."""


def reading_limits(
    spec: DataSpec, block_size: int, max_tokens: int | None, decisions: Decisions
) -> list[Limit]:
    # A run waits for all its data if shares follow the sources' sizes, or validation samples what trains.
    has_shares = len(spec.sources) == 1 or bool(spec.weights) or "quotas" in decisions
    holds_out = spec.val_source is not None or spec.val_fraction != 0
    extents = decisions.get("extents", [start_tokens(block_size)] * len(spec.sources))
    # How far a stream is read must not depend on the block size that it then decides.
    requested_block_size = decisions.get("requested_block_size", block_size)
    limits = []
    for source, share, extent in zip(spec.sources, _most_shares(spec), extents, strict=True):
        needed = _tokens_to_read(source, max_tokens and math.ceil(max_tokens * share), requested_block_size)
        may_start = source.is_stream and source.version > 1 and has_shares and holds_out
        limits.append(Limit(needed, extent if may_start and needed and extent and extent < needed else None))
    return limits


def _most_shares(spec: DataSpec) -> list[float]:
    """The part of the budget that each source may have to supply."""
    return (
        [weight / sum(spec.weights) for weight in spec.weights] if spec.weights else [1] * len(spec.sources)
    )


def _tokens_to_read(source: Source, budget: int | None, block_size: int) -> int | None:
    """Whole groups for the budget, one for what is held out, and one for copies of that."""
    if not source.is_stream:
        return source.sample.max_tokens if source.sample else None
    if not budget:
        return None
    group, spare_groups = STREAM_GROUP * block_size, 1 if source.version == 1 else 2
    return (math.ceil(budget / group) + spare_groups) * group + 1


def read_source(source: Source, limit: Limit, tokenizer: Tokenizer, progress: Progress) -> Corpus:
    """The tokens needed, or only the start if the rest can arrive while the run trains."""
    if limit.needed and limit.start:
        corpus = prepare(source, tokenizer, max_tokens=limit.start, progress=progress)
        if has_enough(corpus, limit.needed) or can_grow(corpus, limit.needed):
            return corpus
    return prepare(source, tokenizer, max_tokens=limit.needed, progress=progress)


def held_out_extent(source: Source, corpus: Corpus, needed: int | None, block_size: int) -> int | None:
    """How far into a source its held-out sample reaches. None is to its end."""
    if source.is_stream and needed and not corpus.has_sequences and len(corpus) > start_tokens(block_size):
        return start_tokens(block_size)
    return None if corpus.is_complete else len(corpus)


def as_if_read_to(corpus: Corpus, tokens: int | None) -> Corpus:
    """Without a limit, a corpus is used whole, even if it was prepared only in part."""
    return replace(corpus, is_complete=True) if tokens is None else corpus.head(tokens, SEQUENCE_GROUP)


def read_val_source(
    spec: DataSpec, corpora: list[Corpus], tokenizer: Tokenizer, progress: Progress
) -> Corpus | None:
    source = spec.val_source
    if source is None:
        return None
    tokens = MAX_HELD_OUT_TOKENS if source.is_stream else None
    corpus = prepare(source, tokenizer, max_tokens=tokens, progress=progress)
    corpus = corpus.held_out or corpus
    if all(corpus.is_chat != other.is_chat for other in corpora):
        raise SlmError(f"Only one of {spec.sources[0]} and {source} holds conversations. Give two of a kind.")
    return corpus if source.version == 1 else as_if_read_to(corpus, tokens)
