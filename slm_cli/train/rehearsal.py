"""Rehearsal: everyday prompts with the starting model's own answers, mixed into a fine-tuning run.

A model that sees only one task learns to treat every prompt as that task. Its own answers teach it nothing
new, and so keep it answering as it did.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from slm_cli.data.corpus import Corpus
from slm_cli.data.windows import Mixture, SequenceWindows, Span, Windows
from slm_cli.decode.engine import Engine
from slm_cli.files import shipped
from slm_cli.progress import Progress
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.train.answering import answer, user_prompts
from slm_cli.train.finetuning import conversations_per_window

# A reply's opening decides its manner, so many short answers keep more than a few long ones would.
# The long ones keep the model from stopping early.
_LONG_ANSWER_TOKENS, _SHORT_ANSWER_TOKENS = 48, 10
_LONG_ANSWERS = 16
_QUOTA_SCALE = 10_000


@dataclass(frozen=True)
class Rehearsal:
    """Conversations side by side. An answer that was cut short has no end token, so it teaches no stop."""

    ids: np.ndarray
    is_target: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_stored(cls, stored: Mapping[str, np.ndarray]) -> Self | None:
        if "rehearsal.ids" not in stored:
            return None
        return cls(*(np.array(stored[f"rehearsal.{key}"]) for key in ("ids", "is_target", "ends")))

    def to_stored(self) -> dict[str, np.ndarray]:
        """The keys are the stored format, and never change."""
        return {"rehearsal.ids": self.ids, "rehearsal.is_target": self.is_target, "rehearsal.ends": self.ends}

    def chats(self, tokenizer: Tokenizer) -> bool:
        """Some base models come with a chat template, but never end a reply. Reasoning takes longer."""
        reasons = tokenizer.token_id("</think>") is not None
        return reasons or bool(np.isin(self.ids[self.ends - 1], tokenizer.stop_ids).any())

    def mixed_into(self, data: Windows, share: float, context: int, tokenizer: Tokenizer) -> Windows:
        corpus = Corpus([self.ids], tokenizer, "", is_chat=True, ends=self.ends, targets=self.is_target)
        windows: list[list[Span]] = [[]]
        most = conversations_per_window(data, context)
        for start, end in zip([0, *self.ends[:-1].tolist()], self.ends.tolist(), strict=True):
            length = end - start - 1
            if len(windows[-1]) == most or sum(used for _, used in windows[-1]) + length > context:
                windows.append([])
            windows[-1].append((start, length))
        quota = max(1, round(share * _QUOTA_SCALE))
        return Mixture([data, SequenceWindows(corpus, windows, context)], [_QUOTA_SCALE - quota, quota])


def everyday_prompts() -> list[str]:
    return (shipped("data") / "everyday.txt").read_text("utf-8").splitlines()


def make_rehearsal(engine: Engine, wanted: int, context: int, progress: Progress) -> Rehearsal | None:
    """About `wanted` conversations, of at most `context` tokens. None if no prompt leaves room to answer."""
    texts = everyday_prompts()[: max(wanted, _LONG_ANSWERS)]
    prompts = [prompt for prompt in user_prompts(engine.tokenizer, texts) if len(prompt.ids) < context]
    if not prompts:
        return None
    completions = answer(engine, prompts[:_LONG_ANSWERS], _LONG_ANSWER_TOKENS)
    completions += answer(engine, prompts[_LONG_ANSWERS:], _SHORT_ANSWER_TOKENS, progress)
    ids, is_target, ends = [], [], []
    for index in np.random.default_rng(0).permutation(len(prompts)):  # spreads the long ones over the windows
        prompt, completion = prompts[index], completions[index]
        reply = completion.token_ids[: context + 1 - len(prompt.ids)]
        ids += prompt.ids + reply
        is_target += [False] * len(prompt.ids) + [True] * len(reply)
        ends.append(len(ids))
    return Rehearsal(np.array(ids, np.int32), np.array(is_target), np.array(ends, np.int64))
