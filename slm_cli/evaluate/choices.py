"""Multiple choice: a model's answer is the choice that it finds likeliest after the context.

The conventions are those of EleutherAI's lm-evaluation-harness, so that the figures can be compared.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slm_cli.decode.engine import Engine
from slm_cli.errors import SlmError
from slm_cli.evaluate.questions import Question
from slm_cli.evaluate.scoring import UNSCORED, Passage, context_length, score, standard_error
from slm_cli.progress import Progress, silent


@dataclass(frozen=True)
class ChoiceScores:
    accuracy: float
    accuracy_stderr: float
    accuracy_norm: float  # with each choice's log-probability divided by its length in characters
    accuracy_norm_stderr: float
    questions: int


class _Encoded(NamedTuple):
    context: list[int]
    choices: list[list[int]]


def evaluate_choices(
    engine: Engine, questions: Sequence[Question], context: int | None = None, progress: Progress = silent
) -> ChoiceScores:
    context = context_length(engine.backend.config, context)
    size = engine.backend.step_tokens // 16  # one choice of each of these questions about fills a step
    right = right_norm = done = 0
    while done < len(questions):
        group = [_encode(engine, question, context) for question in questions[done : done + size]]
        longest = max(len(item.context) + max(map(len, item.choices)) for item in group)
        group = group[: engine.backend.capacity(longest)]
        for question, logprobs in zip(questions[done : done + size], _logprobs(engine, group), strict=False):
            lengths = [len(choice) for choice in question.choices]
            right += int(logprobs.argmax() == question.answer)
            right_norm += int((logprobs / lengths).argmax() == question.answer)
        done += len(group)
        progress("Evaluating", done, len(questions))
    plain, norm = right / done, right_norm / done
    return ChoiceScores(plain, standard_error(plain, done), norm, standard_error(norm, done), done)


def _logprobs(engine: Engine, group: Sequence[_Encoded]) -> list[np.ndarray]:
    """Each question has a slot. Its context runs with its first choice; later choices overwrite that one."""
    order = sorted((choice, slot) for slot, item in enumerate(group) for choice in range(len(item.choices)))

    def passages() -> Iterator[Passage]:
        for choice, slot in order:
            context, ids = group[slot].context, group[slot].choices[choice]
            start = len(context) - 1 if choice else 0
            targets = [UNSCORED] * (len(context) - 1) + ids
            yield Passage(slot, start, np.array((context + ids)[start:-1]), np.array(targets[start:]))

    with engine.borrow_backend() as backend:
        rows = np.concatenate(list(score(backend, engine.vocab, passages())))
    totals, at = [np.empty(len(item.choices)) for item in group], 0
    for choice, slot in order:
        count = len(group[slot].choices[choice])
        totals[slot][choice] = rows[at : at + count, 0].sum()
        at += count
    return totals


def _encode(engine: Engine, question: Question, limit: int) -> _Encoded:
    """A choice follows a space unless it brings its own, and is tokenised together with the context."""
    stem = question.context.rstrip()  # a space belongs to the token after it
    context, choices = engine.encode(stem).ids, []
    for choice in question.choices:
        joined = not question.context or question.context != stem or choice[0].isspace()
        text = question.context[len(stem) :] + ("" if joined else " ") + choice
        whole = engine.encode(stem + text).ids
        follows = stem and whole[: len(context)] == context
        ids = whole[len(context) :] if follows else engine.tokenizer.encode(text, continued=bool(stem))
        if not 0 < len(ids) <= limit:
            raise SlmError(
                f"{question.place}: a choice has {len(ids):,} tokens, but must have from 1 to the context's "
                f"{limit:,}. Change the choice or --context."
            )
        choices.append(ids)
    return _Encoded(context[-(limit + 1 - max(map(len, choices))) :], choices)
