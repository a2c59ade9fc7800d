"""The closing report of a fine-tuning run: a few prompts that it never trained on, before and after."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from slm_cli.data.corpus import Corpus
from slm_cli.data.training import TrainingData
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Prompt
from slm_cli.text.chat import SENTINEL
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.train.answering import answer, takes_questions, user_prompt
from slm_cli.train.callback import BeforeAfter

UNRELATED_QUESTION = "What is the capital of France?"
"""It is not among the prompts that are rehearsed."""

_HELD_OUT_PROMPTS = 3
_TEXT_PROMPT_TOKENS = 24
_ANSWER_TOKENS = 64
_STORED_KEY = "previews"


@dataclass(frozen=True)
class Preview:
    """A prompt, kept with the run until its end. The names of the fields are the stored format."""

    kind: str
    prompt: str
    ids: list[int]
    is_turn: bool
    expected: str | None = None
    before: str | None = None


def stored_previews(previews: Sequence[Preview]) -> dict[str, np.ndarray]:
    """With the optimizer's state, which no export includes, since they quote the user's data."""
    return {_STORED_KEY: np.frombuffer(json.dumps(list(map(asdict, previews))).encode(), np.uint8)}


def read_previews(stored: Mapping[str, np.ndarray]) -> list[Preview] | None:
    if _STORED_KEY not in stored:
        return None
    return [Preview(**fields) for fields in json.loads(stored[_STORED_KEY].tobytes())]


def make_previews(engine: Engine, data: TrainingData, own_prompt: str) -> list[Preview]:
    """`engine` runs the starting model."""
    held_out = next((part.corpus for part in data.validation if part.corpus), None)
    previews: list[Preview] = []
    if held_out and held_out.is_chat:
        previews += _conversations(held_out, data.tokenizer, data.spec.sources[0].as_pairs)
    elif held_out:
        previews += _passages(held_out, min(_TEXT_PROMPT_TOKENS, max(1, engine.context // 2)))
    if takes_questions(data.tokenizer):
        prompt = user_prompt(data.tokenizer, UNRELATED_QUESTION)
        previews.append(Preview("Unrelated", prompt.text, prompt.ids, is_turn=True))
    if own_prompt or not previews:
        previews.append(_own_preview(engine, own_prompt, data.is_chat))
    previews = [preview for preview in previews if len(preview.ids) < engine.context]
    answers = _answers(engine, previews)
    return [replace(preview, before=text) for preview, text in zip(previews, answers, strict=True)]


def before_and_after(
    engine: Engine, previews: Sequence[Preview], own_prompt: str, is_chat: bool
) -> list[BeforeAfter]:
    """`engine` runs the trained model. `log.prompt` may have changed since the run began."""
    if own_prompt and all(preview.prompt != own_prompt for preview in previews):
        previews = [*previews, _own_preview(engine, own_prompt, is_chat)]
    return [
        BeforeAfter(preview.kind, preview.prompt, preview.expected, preview.before, after)
        for preview, after in zip(previews, _answers(engine, previews), strict=True)
    ]


def _answers(engine: Engine, previews: Sequence[Preview]) -> list[str]:
    prompts = [Prompt(preview.prompt, preview.ids, is_turn=preview.is_turn) for preview in previews]
    completions = answer(engine, prompts, _ANSWER_TOKENS)
    return [each.text + ("…" if each.finish_reason == "length" else "") for each in completions]


def _own_preview(engine: Engine, text: str, is_chat: bool) -> Preview:
    prompt = user_prompt(engine.tokenizer, text) if is_chat else engine.encode(text)
    return Preview("Prompt", text, prompt.ids, is_chat)


def _conversations(corpus: Corpus, tokenizer: Tokenizer, as_pairs: bool) -> Iterator[Preview]:
    """Each up to its first trained reply. Of a pair, the chosen side."""
    candidates = range(0, len(corpus.conversation_numbers), 2 if as_pairs else 1)
    for index in candidates[:: max(1, len(candidates) // _HELD_OUT_PROMPTS)][:_HELD_OUT_PROMPTS]:
        ids, is_target = corpus.sequence(index)
        start = int(is_target.argmax())
        end = start + int(np.append(is_target[start:], False).argmin())
        prompt, reply = ids[:start].tolist(), ids[start:end].tolist()
        expected = tokenizer.decode([token for token in reply if token not in tokenizer.stop_ids])
        yield Preview("Held out", _last_question(tokenizer, prompt), prompt, True, expected)


def _last_question(tokenizer: Tokenizer, ids: list[int]) -> str:
    """The text of a prompt, without what the template puts before and after the user's last message."""
    if not takes_questions(tokenizer):
        return tokenizer.decode(ids)
    before, _, after = tokenizer.decode(user_prompt(tokenizer, SENTINEL).ids).partition(SENTINEL)
    text = tokenizer.decode(ids).removeprefix(before).removesuffix(after)
    header = before[before.rstrip().rfind("\n") + 1 :]  # such as "user\n"
    return text.rpartition(f"\n{header}")[2] if header.strip() else text


def _passages(corpus: Corpus, length: int) -> Iterator[Preview]:
    step, bos = max(len(corpus) // _HELD_OUT_PROMPTS, length), corpus.tokenizer.window_bos
    for start in range(0, len(corpus), step)[:_HELD_OUT_PROMPTS]:
        ids = corpus.read(start, start + length).tolist()
        if bos is not None and ids[0] != bos:
            ids = [bos, *ids]
        yield Preview("Held out", corpus.tokenizer.decode(ids), ids, is_turn=False)
