"""What a run trains and validates on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slm_cli.data.corpus import Corpus
from slm_cli.data.encoding import SEQUENCE_GROUP
from slm_cli.data.folders import has_enough
from slm_cli.data.growing import GrowingWindows
from slm_cli.data.held_out import Wanted, split_sequences, split_texts
from slm_cli.data.parts import (
    MAX_HELD_OUT_SEQUENCES,
    MAX_HELD_OUT_TOKENS,
    Packing,
    Part,
    check_held_out_size,
    sequence_part,
    text_part,
)
from slm_cli.data.sources import Source, hash_values
from slm_cli.data.spec import (
    DataSpec,
    Decisions,
    as_if_read_to,
    held_out_extent,
    read_source,
    read_val_source,
    reading_limits,
)
from slm_cli.data.version1 import split as version1
from slm_cli.data.windows import STREAM_GROUP, Mixture, Windows
from slm_cli.numbers import short_count
from slm_cli.progress import Progress, silent
from slm_cli.text.tokenizer import Tokenizer

_LEAST_HELD_OUT_TOKENS = 4096  # of a small corpus, if that is no more than a tenth
_QUOTA_SCALE = 10**6
_LEAST_FITTED_BLOCK = 256


class Validation(NamedTuple):
    name: str
    windows: Windows
    share: float
    """Its weight in the run's validation loss."""
    corpus: Corpus | None
    """None if the windows are those that train."""


@dataclass(frozen=True)
class TrainingData:
    train: Windows
    validation: list[Validation]
    is_held_out: bool
    """Whether the validation data is never trained on."""
    digest: str
    """Changes with the data and its split, but not when more of a stream is read."""
    tokenizer: Tokenizer
    """For conversations, with the chat template that was used."""
    is_chat: bool
    summaries: list[str]
    """What each source holds, and how it was split."""
    spec: DataSpec
    corpora: list[Corpus]
    """Each source's tokens, before the split."""
    block_size: int
    max_length: int
    """Conversations are whole up to this length."""
    too_long: int
    """How many are longer, and so lose some or all of a reply."""
    max_tokens: int | None
    decisions: Decisions

    def describe(self, draws: int) -> str:
        """A line for each source, for a run that draws so many windows."""
        if not isinstance(self.train, Mixture):
            return self.summaries[0]
        lines = zip(
            self.spec.sources,
            self.train.token_shares,
            self.train.epochs_by_part(draws),
            self.summaries,
            strict=True,
        )
        return "\n".join(
            f"{source}, {share:.0%} of the run, {epochs:,.{3 if epochs < 1 else 1}f} epochs: {summary}"
            for source, share, epochs, summary in lines
        )


def training_data(
    spec: DataSpec,
    tokenizer: Tokenizer,
    block_size: int,
    *,
    max_tokens: int | None = None,
    max_length: int | None = None,
    decisions: Decisions | None = None,
    progress: Progress = silent,
) -> TrainingData:
    """`max_tokens` is the run's budget: a stream is read no further, but files are always read whole.

    With `max_length`, conversations stay whole up to that length, and if there is nothing else, their
    lengths decide the block size.
    """
    spec, decisions = spec.resuming(decisions)
    limits = reading_limits(spec, block_size, max_tokens, decisions)
    needed = [limit.needed for limit in limits]
    corpora = [read_source(*pair, tokenizer, progress) for pair in zip(spec.sources, limits, strict=True)]
    given = read_val_source(spec, corpora, tokenizer, progress)
    for named, read in zip((*spec.sources, spec.val_source), (*corpora, given), strict=True):
        if named and read and named.is_stream:
            decisions["commits"] = decisions.get("commits", {}) | {named.name_digest: read.commit}

    if spec.sources[0].version == 1 and len(corpora) == 1:
        source, corpus, given = spec.sources[0], corpora[0], given or corpora[0].held_out
        parts = [version1.split(source, corpus, spec.val_source, given, spec.val_fraction, block_size)]
        is_disjoint = True
    else:
        # The cache may hold more of a stream than this budget needs, which must make no difference.
        corpora = [as_if_read_to(*pair) for pair in zip(corpora, needed, strict=True)]
        if "extents" not in decisions:  # a new run
            sources = zip(spec.sources, corpora, needed, strict=True)
            decisions["extents"] = [held_out_extent(*each, block_size) for each in sources]
            if tokenizer.window_bos is not None:
                decisions["window_bos"] = tokenizer.window_bos
        if max_length:
            decisions |= {"max_length": max_length, "requested_block_size": block_size}
            if all(corpus.is_chat for corpus in corpora):
                block_size = min(_fitted_block_size(corpora, spec.sources[0].as_pairs), max_length)
        packing = Packing(
            block_size,
            decisions.get("max_length", block_size),
            spec.sources[0].as_pairs,
            decisions.get("window_bos"),
        )
        is_disjoint, parts = _split(spec, corpora, given, packing, decisions["extents"], needed)

    if len(parts) == 1:
        train, shares = parts[0].train, [1.0]
    else:
        quotas = decisions.setdefault("quotas", _quotas(parts, spec.weights))
        train = mixture = Mixture([part.train for part in parts], quotas)
        shares = mixture.token_shares
    validation = _validation(spec, parts, shares)
    is_held_out = is_disjoint and validation[0].corpus is not None
    chat_corpus = next((corpus for corpus in corpora if corpus.is_chat), None)
    return TrainingData(
        train=train,
        validation=validation,
        is_held_out=is_held_out,
        digest=_digest(spec, corpora, parts, tokenizer, block_size),
        tokenizer=(chat_corpus or corpora[0]).tokenizer,
        is_chat=chat_corpus is not None,
        summaries=_summaries(spec, corpora, parts, is_disjoint),
        spec=spec,
        corpora=corpora,
        block_size=block_size,
        max_length=decisions.get("max_length", block_size),
        too_long=sum(part.too_long for part in parts),
        max_tokens=max_tokens,
        decisions=decisions,
    )


def _fitted_block_size(corpora: list[Corpus], as_pairs: bool) -> int:
    """A power of two that holds nine conversations or pairs in ten. Short windows allow small batches."""
    step = 2 if as_pairs else 1
    ends = [corpus.ends[step - 1 :: step] for corpus in corpora if corpus.ends is not None]
    usual = np.percentile(np.concatenate([np.diff(each, prepend=0) for each in ends]), 90)
    return max(2 ** math.ceil(math.log2(usual)), 1 if as_pairs else _LEAST_FITTED_BLOCK)


def _split(
    spec: DataSpec,
    corpora: list[Corpus],
    given: Corpus | None,
    packing: Packing,
    extents: list[int | None],
    needed: list[int | None],
) -> tuple[bool, list[Part]]:
    """Whether the validation data is unlike the training data, and each source's windows."""
    block_size = packing.block_size
    # data.val_source validates the whole run. It is listed with the first source.
    named = [given, *[None] * (len(corpora) - 1)] if given else [corpus.held_out for corpus in corpora]
    wanted = [
        Wanted(extent=extent) if given or own else _wanted(spec, source, corpus, block_size, extent)
        for source, corpus, own, extent in zip(spec.sources, corpora, named, extents, strict=True)
    ]
    is_disjoint, parts = True, {}
    for has_sequences in (False, True):
        members = [index for index, corpus in enumerate(corpora) if corpus.has_sequences == has_sequences]
        group = (
            [corpora[index] for index in members],
            [wanted[index] for index in members],
            [corpus for corpus in named if corpus and corpus.has_sequences == has_sequences],
        )
        if has_sequences:
            sequences = split_sequences(*group)
            for index, chosen, held_out, copies in zip(members, *sequences, strict=True):
                source, held_out = spec.sources[index], named[index] or held_out
                parts[index] = sequence_part(source, corpora[index], chosen, held_out, copies, packing)
        else:
            texts = split_texts(*group)
            is_disjoint = texts.is_disjoint
            for index, train, held_out, copies in zip(
                members, texts.train, texts.held_out, texts.copies, strict=True
            ):
                source, held_out = spec.sources[index], named[index] or held_out
                least = block_size + 1 if len(corpora) == 1 else 2
                corpus, tokens = corpora[index], needed[index]
                parts[index] = text_part(source, corpus, train, held_out, copies, packing, least)
                if source.is_stream and tokens and not has_enough(corpus, tokens):
                    text = texts.new_filter() if texts.new_filter else None
                    windows = GrowingWindows(source, corpus, tokens, text, packing)
                    parts[index] = parts[index]._replace(train=windows)
    return is_disjoint, [parts[index] for index in range(len(corpora))]


def _wanted(spec: DataSpec, source: Source, corpus: Corpus, block_size: int, extent: int | None) -> Wanted:
    """Of a stream, the size is reckoned from its first group, and so is the same for every budget."""
    fraction = spec.val_fraction
    if fraction == 0:
        return Wanted(extent=extent)
    if corpus.has_sequences:
        total = int(corpus.conversation_numbers[-1]) + 1
        total = min(total, SEQUENCE_GROUP) if source.is_stream else total
        if fraction is None:
            size = min(total // 10, MAX_HELD_OUT_SEQUENCES)
        else:
            size = min(max(round(total * fraction), 1), total - 1)
        return Wanted(size, max(size, total // 10), extent)

    total = min(len(corpus), STREAM_GROUP * block_size) if source.is_stream else len(corpus)
    if fraction is not None:
        size = round(total * fraction)
    elif source.is_stream:
        size = total // 10
    else:  # 2% of the text, but more of a small one and less of a huge one
        enough = max(8 * (block_size + 1), _LEAST_HELD_OUT_TOKENS)
        size = min(max(total // 50, min(total // 10, enough)), max(MAX_HELD_OUT_TOKENS, block_size + 1))
    if len(spec.sources) == 1:
        check_held_out_size(source, total, size, block_size, fraction)
    return Wanted(size, max(size, total // 10), extent)


def _quotas(parts: list[Part], weights: Sequence[float] | None) -> list[int]:
    """How many windows each source gives for every sum(quotas) that are drawn."""
    if weights is None:
        return [len(part.train) for part in parts]
    windows = [
        weight * len(part.train) / part.train.tokens for part, weight in zip(parts, weights, strict=True)
    ]
    return [max(1, round(_QUOTA_SCALE * count / sum(windows))) for count in windows]


def _validation(spec: DataSpec, parts: list[Part], shares: list[float]) -> list[Validation]:
    """Sources with nothing held out are not validated, unless that is true of all."""
    names = [str(spec.val_source or source) for source in spec.sources]
    held_out = [
        Validation(name, part.val, share, part.held_out)
        for name, part, share in zip(names, parts, shares, strict=True)
        if part.val
    ]
    chosen = held_out or [
        Validation(str(source), part.train, share, None)
        for source, part, share in zip(spec.sources, parts, shares, strict=True)
    ]
    total = sum(each.share for each in chosen)
    return [each._replace(share=each.share / total) for each in chosen]


def _digest(
    spec: DataSpec, corpora: list[Corpus], parts: list[Part], tokenizer: Tokenizer, block_size: int
) -> str:
    facts: list[object] = [tokenizer.digest, block_size]
    for source, corpus, part in zip(spec.sources, corpora, parts, strict=True):
        # A stream is known by its first draws, which stay as they are however far it is read.
        facts.append(_first_draws(part.train) if source.is_stream else (corpus.digest, part.train.tokens))
        facts.append((part.val.tokens, _first_draws(part.val)) if part.val else None)
    return hash_values(*facts, *(spec.weights or ()))


def _first_draws(windows: Windows) -> str:
    return hash_values(windows.take(windows.shuffled(0, 0, min(len(windows), 16))).inputs.tolist())


def _summaries(spec: DataSpec, corpora: list[Corpus], parts: list[Part], is_disjoint: bool) -> list[str]:
    validates_on_training = not any(part.val for part in parts)
    lines = []
    for corpus, part in zip(corpora, parts, strict=True):
        remarks = [
            corpus.summary + (f", at commit {corpus.commit[:7]}" if corpus.commit else ""),
            *part.remarks,
        ]
        if isinstance(part.train, GrowingWindows):
            remarks.append(f"the download goes on to {short_count(part.train.tokens)} while the run trains")
        if spec.val_source and corpus.held_out:
            remarks.append("its own validation files are left out")
        if spec.val_fraction is not None and (spec.val_source or corpus.held_out):
            remarks.append("data.val_fraction does not apply")
        if part.val:
            origin = f" in {spec.val_source}" if spec.val_source else ""
            origin = origin or (" in its validation files" if corpus.held_out else "")
            role = f"held out{origin}" if is_disjoint else f"to validate{origin}, most of which also train"
            remarks.append(f"{short_count(part.val.tokens)} tokens {role}")
        elif validates_on_training:
            remarks.append("validating on the training data")
        lines.append("; ".join(remarks))
    return lines
