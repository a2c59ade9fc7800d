"""The forward passes of one step: which tokens of each running request go into them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from slm_cli.decode.backend import PENDING, Backend, Draws, Span
from slm_cli.decode.clients import Entry
from slm_cli.decode.request import Draft, Event, Request

_SCORED_TOKENS = 256  # in one step; each takes a whole row of logits on the host
# Of a step's prefill. Long prompts get at least this, and no more while a live client is waiting for tokens.
_LONG_PROMPT_SHARE = 1 / 4


class Launched(NamedTuple):
    entries: list[Entry]
    draws: Draws
    drafts: Mapping[Entry, Draft] = {}


def is_long(request: Request, backend: Backend) -> bool:
    """Whether it is still reading a prompt that needs more than one step."""
    return not request.token_ids and len(request.prompt.ids) - request.prefix_cache_hits > backend.step_tokens


def score_prompts(
    backend: Backend, vocab: int, batch: list[Entry], scoring: list[Entry]
) -> Iterator[tuple[Entry, Event]]:
    """Advance the prompts that want log-probabilities, and yield the last event of any request that ends.

    A prompt's last token is left, to be decoded like any other.
    """
    wanted = {entry: entry.request.num_uncomputed - 1 for entry in scoring}
    spans = {}
    for entry, count in _chunks(backend, batch, wanted, min(_SCORED_TOKENS, backend.step_tokens)).items():
        request, start = entry.request, entry.request.num_computed
        tokens = request.context_ids[start : start + count]
        spans[entry] = Span(entry.slot, start, tokens, request.unscored(start + count))
    logits = backend.forward(list(spans.values()))[:, :vocab]
    for entry, span in spans.items():
        request, rows, logits = entry.request, logits[: span.outputs], logits[span.outputs :]
        try:
            request.score_prompt(rows)
        except Exception as error:
            yield entry, Event(request.id, [], "", error=error)
            continue
        request.num_computed += len(span.tokens)
        if request.finish_reason:  # it asked for no new tokens
            yield entry, request.event(0)


def launch(backend: Backend, vocab: int, batch: list[Entry], cache_length: int) -> Launched | None:
    """Start a token for each request that is decoding, and a chunk of prefill."""
    spans: dict[Entry, Span] = {}
    wanted: dict[Entry, int] = {}
    for entry in batch:
        request = entry.request
        if request.is_scoring or entry.has_ended:
            continue
        if entry.tokens_in_flight:
            if request.can_run_ahead:
                spans[entry] = Span(entry.slot, request.num_computed, (PENDING,))
        elif request.token_ids and request.num_computed + 1 == len(request.context_ids):
            spans[entry] = Span(entry.slot, request.num_computed, request.context_ids[-1:])
        else:  # a prompt, or the tokens that a grammar forced
            wanted[entry] = request.num_uncomputed
    for entry, count in _chunks(backend, batch, wanted, backend.step_tokens).items() if wanted else ():
        request, start = entry.request, entry.request.num_computed
        if start == request.prefix_cache_hits and not request.token_ids:
            request.started = time.perf_counter()
        tokens = request.context_ids[start : start + count]
        spans[entry] = Span(entry.slot, start, tokens, outputs=int(count == wanted[entry]))
    if not spans:
        return None
    guesses = _guesses(backend, spans, cache_length) if len(spans) < backend.draft_rows else None
    launched = _verify(backend, vocab, spans, guesses) if guesses else _sample(backend, vocab, spans)
    for entry, span in spans.items():
        entry.request.num_computed += len(span.tokens)
        entry.tokens_in_flight += span.outputs
    return launched


def _chunks(backend: Backend, batch: list[Entry], wanted: dict[Entry, int], budget: int) -> dict[Entry, int]:
    """Chunked prefill: share `budget` tokens among the requests that want some, short prompts first."""
    long = [entry for entry in wanted if is_long(entry.request, backend)]
    long_share = math.ceil(budget * _LONG_PROMPT_SHARE) if long else 0
    chunks: dict[Entry, int] = {}

    def hand_out(entries: list[Entry], tokens: int) -> int:
        for entry in entries:
            if tokens:
                chunks[entry] = min(wanted[entry], tokens)
                tokens -= chunks[entry]
        return tokens

    spare = hand_out([entry for entry in wanted if entry not in long], budget - long_share)
    is_watched = any(entry.client.is_live and entry.request.token_ids for entry in batch)
    hand_out(long, long_share if is_watched else long_share + spare)
    return chunks


def _guesses(backend: Backend, spans: dict[Entry, Span], cache_length: int) -> dict[Entry, list[int]]:
    """The more rows a pass has, the less of its time goes on the weights, and the surer a guess must be."""
    rows, guesses = sum([len(span.tokens) for span in spans.values()]), {}
    min_chance = rows * backend.row_cost / (1 + (rows - 1) * backend.row_cost)
    share = (backend.draft_rows - rows) // len(spans)
    for entry, span in spans.items():
        request = entry.request
        if request.drafter and span.outputs:
            room = min(
                cache_length - len(request.context_ids),
                request.sampling.max_new_tokens - len(request.token_ids) - 1,
            )
            if tokens := request.drafter.propose(min(share, room), min_chance):
                guesses[entry] = tokens
    return guesses


def _verify(
    backend: Backend, vocab: int, spans: dict[Entry, Span], guesses: dict[Entry, list[int]]
) -> Launched:
    """Run the spans with their guesses. The logits last until the next pass, which comes after delivery."""
    extended = [
        Span(slot, start, [*tokens, *guesses.get(entry, ())], outputs + len(guesses.get(entry, ())))
        for entry, (slot, start, tokens, outputs) in spans.items()
    ]
    logits = backend.forward(extended)[:, :vocab]
    draws, drafts = {}, {}
    for entry, span in zip(spans, extended, strict=True):
        rows, logits = logits[: span.outputs], logits[span.outputs :]
        if span.outputs:
            draws[entry] = entry.request.sampler.sample(rows[0])
        if entry in guesses:
            drafts[entry] = Draft(guesses[entry], rows[1:])
    return Launched(list(draws), lambda: list(draws.values()), drafts)


def _sample(backend: Backend, vocab: int, spans: dict[Entry, Span]) -> Launched:
    """Requests with rules that the device's sampler lacks get a pass of their own."""
    for_host = backend.samples_on_device and {
        entry: spans[entry] for entry in spans if entry.request.sampler.needs_host
    }
    if not for_host:
        return _run(backend.sample, spans, vocab)
    host = _run(backend.sample_on_host, for_host, vocab)
    if len(for_host) == len(spans):
        return host
    device = _run(backend.sample, {entry: spans[entry] for entry in spans if entry not in for_host}, vocab)
    return Launched(host.entries + device.entries, lambda: host.draws() + device.draws())


def _run(sample: Callable[..., Draws], spans: dict[Entry, Span], vocab: int) -> Launched:
    drawing = [entry for entry, span in spans.items() if span.outputs]
    samplers = [entry.request.sampler for entry in drawing]
    return Launched(drawing, sample(list(spans.values()), samplers, vocab))
