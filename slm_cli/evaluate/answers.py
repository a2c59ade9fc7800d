"""Exact match: answer each conversation greedily, and compare with the reply that its row gives."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from slm_cli.decode.chat import fit_chat, with_defaults
from slm_cli.decode.engine import Engine
from slm_cli.decode.prompts import ChatRow, read_chats
from slm_cli.decode.reply import ReplyParser, spelt_controls
from slm_cli.decode.request import Completion, Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError
from slm_cli.evaluate.scoring import standard_error
from slm_cli.progress import Progress, silent
from slm_cli.text.chat import Message, to_json

log = logging.getLogger(__name__)

GREEDY = Sampling(temperature=0)
_SPARE_TOKENS = 32
_REASONING_TOKENS = 2048  # for a model that reasons first, however short the answer


class Answer(NamedTuple):
    place: str  # the row's file and line
    prompt: str  # its last message before the reply
    expected: str
    answer: str
    is_exact: bool
    was_cut: bool


@dataclass(frozen=True)
class AnswerScores:
    exact_match: float
    exact_match_stderr: float
    rows: int
    answers: list[Answer] = field(repr=False)

    @property
    def misses(self) -> list[Answer]:
        return [answer for answer in self.answers if not answer.is_exact]


def read_answered_rows(path: Path, encoding: str, variables: Mapping[str, Any]) -> list[ChatRow]:
    """The rows of a file whose replies are right answers."""
    given = read_chats(path, encoding, variables=variables)
    rows = [row for row in given if row.is_desirable]
    if not rows:
        raise SlmError(f"Every reply in {path} is marked as one not to learn. Give rows with right answers.")
    if len(rows) < len(given):
        log.warning(f"Leaving out {len(given) - len(rows):,} rows whose reply is marked as one not to learn.")
    return rows


def evaluate_answers(
    engine: Engine, rows: Sequence[ChatRow], sampling: Sampling = GREEDY, progress: Progress = silent
) -> AnswerScores:
    """Each row gets room for twice its own reply, so a model that rambles wastes little time."""
    prompts, samplings, parsers, right_answers = [], [], [], []
    for row in rows:
        try:
            if row.reply is None:
                raise SlmError("there is no reply to compare with. End each row with the right answer.")
            expected = _expected(row.reply)
            limit = 2 * len(engine.tokenizer.encode(expected)) + _SPARE_TOKENS
            prompt, parser = _prepare(engine, row, row.reply, replace(sampling, max_new_tokens=limit))
        except SlmError as error:
            raise SlmError(f"{row.place}: {error}") from None
        if _may_reason(engine, row, row.reply) and not sampling.is_constrained:
            limit += _REASONING_TOKENS
        prompts.append(prompt)
        samplings.append(replace(sampling, max_new_tokens=limit))
        parsers.append(parser)
        right_answers.append(expected)

    answers: list[Answer] = []
    completions = (item for item in engine.stream(prompts, samplings) if isinstance(item, Completion))
    for row, expected, parser, completion in zip(rows, right_answers, parsers, completions, strict=True):
        part = parser.push(completion.text, last=True)
        found = _shown(part.content, [(call.name, json.loads(call.arguments)) for call in part.calls])
        was_cut = completion.finish_reason == "length"
        is_exact = same_answer(found, expected) and not was_cut
        answers.append(Answer(row.place, completion.prompt, expected, found, is_exact, was_cut))
        progress("Answering", len(answers), len(rows))
    share = sum(answer.is_exact for answer in answers) / len(answers)
    return AnswerScores(share, standard_error(share, len(answers)), len(answers), answers)


def same_answer(found: str, expected: str) -> bool:
    """White space at the ends does not count. Nor, in JSON, do the layout and the order of keys."""
    if found.strip() == expected.strip():
        return True
    try:
        return bool(_json_value(found) == _json_value(expected))
    except (ValueError, ArithmeticError, RecursionError):
        return False


def _json_value(text: str) -> Any:
    """Numbers are exact, and tagged so that 1 equals 1.0 but not true."""

    def number(digits: str) -> tuple[str, Decimal]:
        return "number", Decimal(digits)

    return json.loads(text, parse_int=number, parse_float=number)


def _prepare(engine: Engine, row: ChatRow, reply: Message, sampling: Sampling) -> tuple[Prompt, ReplyParser]:
    template = engine.template
    calls = engine.call_format if reply.get("tool_calls") else None
    _, prompt = fit_chat(engine, with_defaults(row.chat, template, sampling.is_constrained), sampling)
    parser = ReplyParser.for_prompt(template, prompt.ids, calls, None, sampling.is_constrained)
    return prompt._replace(spelt=spelt_controls(template, calls)), parser


def _may_reason(engine: Engine, row: ChatRow, reply: Message) -> bool:
    if reply.get("reasoning_content") or "</think>" in reply["content"]:
        return True
    is_trained_to = engine.tokenizer.token_id("</think>") is not None
    return is_trained_to and row.chat.variables.get("enable_thinking") is not False


def _expected(reply: Message) -> str:
    """A row's reply as it is compared, without its reasoning."""
    functions = [call["function"] for call in reply.get("tool_calls", ())]
    text = ReplyParser().push(reply["content"], last=True).content
    return _shown(text, [(function["name"], function["arguments"]) for function in functions])


def _shown(text: str, calls: list[tuple[str, Any]]) -> str:
    """A reply that calls tools is judged by its calls alone."""
    return (
        to_json([{"name": name, "arguments": arguments} for name, arguments in calls])
        if calls
        else text.strip()
    )
