"""Prompt-lookup drafting: guess that the text goes on as it did the last time that its ending occurred.

The guesses go through the model in the same pass as the token before them. Each token is still sampled from
its own logits, and a guess is only used if it is the token drawn, so the output never depends on them.
"""

from collections.abc import Sequence

_NGRAM_SIZES = (1, 2, 4, 8)
# For a match of 1, 2-3, 4-7, 8-15 and more tokens: how often the next guess is right, before any is seen.
_PRIOR_HIT_RATES = (0.25, 0.4, 0.65, 0.85, 0.93)
_PRIOR_WEIGHT = 3


class Drafter:
    """Follows one request's tokens. It guesses at each of them, and so learns how often it is right."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._text = "".join(map(chr, ids))  # a character for each id, so that `rfind` does the search
        self._source = 0  # where the guesses are copied from
        self._matched = 0  # how many tokens before there equal the last ones; 0 if there is no guess
        self._hits = [rate * _PRIOR_WEIGHT for rate in _PRIOR_HIT_RATES]
        self._tries = [float(_PRIOR_WEIGHT)] * len(_PRIOR_HIT_RATES)

    def observe(self, token: int) -> None:
        is_hit = self._matched and self._text[self._source] == chr(token)
        if self._matched:
            self._tries[_bucket(self._matched)] += 1
            self._hits[_bucket(self._matched)] += is_hit
        self._text += chr(token)
        if is_hit:
            self._source, self._matched = self._source + 1, self._matched + 1
        else:
            self._search()

    def propose(self, limit: int, min_chance: float) -> list[int]:
        """Up to `limit` tokens, as far as all of them are right with at least that chance."""
        guesses: list[int] = []
        chance = 1.0
        while self._matched and len(guesses) < limit:
            bucket = _bucket(self._matched + len(guesses))
            chance *= self._hits[bucket] / self._tries[bucket]
            if chance < min_chance:
                break
            at, end = self._source + len(guesses), len(self._text)
            guesses.append(ord(self._text[at]) if at < end else guesses[at - end])  # a short loop repeats
        return guesses

    def _search(self) -> None:
        """Find the latest earlier occurrence of the longest ending that has one."""
        self._matched = 0
        for size in _NGRAM_SIZES:
            at = self._text.rfind(self._text[-size:], 0, len(self._text) - 1)
            if at < 0:
                break
            self._source, self._matched = at + size, size


def _bucket(matched: int) -> int:
    return min(matched.bit_length() - 1, len(_PRIOR_HIT_RATES) - 1)
