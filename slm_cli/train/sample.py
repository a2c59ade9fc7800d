"""Text from the model in training: now and then while it learns, and once at the end."""

import copy
import logging
import math
import time
from collections.abc import Sequence
from functools import cached_property

from slm_cli.decode.chat import Conversation
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.decode.torch_backend import TorchBackend
from slm_cli.errors import SlmError, first_line
from slm_cli.model.transformer import Transformer
from slm_cli.train.answering import user_prompt
from slm_cli.train.callback import Callback
from slm_cli.train.plan import Plan
from slm_cli.train.previews import Preview

log = logging.getLogger(__name__)

_CLOSING_TOKENS = 120
_OPENING_CHARACTERS = 32
_GREETING = "Hello!"

_LIVE_TOKENS = 40
_LIVE_SHARE = 0.01  # of the run's time
_FIRST_SAMPLE_SECONDS = 2.0
_LONGEST_SAMPLE_SECONDS = 1.0  # a large model's sample is cut short


def closing_sample(plan: Plan, model: Transformer) -> str:
    prompt, engine = plan.recipe.log.prompt, _open_engine(plan, model)
    sampling = _sampling(plan, _CLOSING_TOKENS)
    if not plan.data.is_chat:
        prompt = prompt or _opening(plan)
        return prompt + engine.generate([prompt], sampling)[0].text
    conversation = Conversation(engine, [{"role": "user", "content": prompt or _GREETING}])
    list(conversation.reply(sampling))
    return "\n".join(f"{message['role']}: {message['content']}" for message in conversation.messages)


def with_live_samples(
    callbacks: Sequence[Callback], plan: Plan, model: Transformer, previews: Sequence[Preview] | None
) -> Sequence[Callback]:
    """`callbacks`, and one more that makes samples if any of them wants some."""
    viewers = [callback for callback in callbacks if callback.wants_samples]
    return [*callbacks, LiveSampler(viewers, plan, model, previews or ())] if viewers else callbacks


class LiveSampler(Callback):
    """Generates between steps, so seldom that it takes a hundredth of the time.

    It only reads the weights, and has its own random numbers, so the run's result does not depend on it.
    """

    def __init__(
        self, viewers: Sequence[Callback], plan: Plan, model: Transformer, previews: Sequence[Preview]
    ) -> None:
        self._viewers, self._plan, self._model, self._previews = viewers, plan, model, previews
        self._due = time.monotonic() + _FIRST_SAMPLE_SECONDS

    def on_step(self, step: int) -> None:
        start = time.monotonic()
        if start < self._due or step == self._plan.hparams.steps:
            return
        try:
            text = self._sample(deadline=start + _LONGEST_SAMPLE_SECONDS)
        except SlmError:  # if the weights have diverged, the trainer will say so
            pass
        except Exception as error:  # a sample is not worth a run
            log.warning("No more samples are shown, since one failed: %s", first_line(error))
            self._due = math.inf
            return
        else:
            for viewer in self._viewers:
                viewer.on_sample(step, text)
        self._due = start + (time.monotonic() - start) / _LIVE_SHARE

    def _sample(self, deadline: float) -> str:
        engine, prompt = self._engine, self._prompt
        text = (
            prompt.text
            if len(prompt.text) <= _OPENING_CHARACTERS
            else f"…{prompt.text[-_OPENING_CHARACTERS:]}"
        )
        if prompt.is_turn:
            text += " → "
        request = engine.add(prompt, _sampling(self._plan, _LIVE_TOKENS))
        try:
            while engine.unfinished and time.monotonic() < deadline:
                for event in engine.step():
                    if event.error:
                        raise event.error
                    text += event.text
        finally:
            engine.abort(request)
            engine.forget_prefixes()  # the next sample has other weights, so no cached key will be right
        return text

    @cached_property
    def _engine(self) -> Engine:
        return _open_engine(self._plan, self._model)

    @cached_property
    def _prompt(self) -> Prompt:
        """`log.prompt`, or else a held-out prompt of a fine-tuning run, or else the data's first words."""
        plan, text = self._plan, self._plan.recipe.log.prompt
        if self._previews and not text:
            first = self._previews[0]
            prompt = Prompt(first.prompt, first.ids, is_turn=first.is_turn)
        elif plan.data.is_chat:
            prompt = user_prompt(plan.data.tokenizer, text or _GREETING)
        else:
            prompt = self._engine.encode(text or _opening(plan))
        return prompt._replace(ids=prompt.ids[-plan.config.block_size :])


def _open_engine(plan: Plan, model: Transformer) -> Engine:
    """On a copy of the modules that shares the weights, but is neither compiled nor in training mode."""
    modules = copy.deepcopy(model, memo={id(parameter): parameter for parameter in model.parameters()})
    for block in modules.blocks:
        vars(block).pop("forward", None)  # compiling and activation checkpointing each set their own
    return Engine(TorchBackend(modules.eval()), plan.data.tokenizer)


def _sampling(plan: Plan, tokens: int) -> Sampling:
    return Sampling(max_new_tokens=min(tokens, 2 * plan.config.block_size), seed=plan.hparams.seed)


def _opening(plan: Plan) -> str:
    """The first few words of the data."""
    corpus = plan.data.corpora[0]
    if corpus.has_sequences:
        return ""
    tokens = min(_OPENING_CHARACTERS, plan.hparams.context // 2)
    line = corpus.tokenizer.decode(corpus.read(0, tokens).tolist()).strip().partition("\n")[0]
    opening = line[:_OPENING_CHARACTERS].rstrip("\ufffd")  # the last character may be cut in two
    return opening.rpartition(" ")[0] or opening
