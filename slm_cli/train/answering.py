"""Greedy answers from a model that is not the one in training, for rehearsal and the closing report."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import count_parameters
from slm_cli.decode.choose import BackendOptions, open_backend
from slm_cli.decode.engine import Engine
from slm_cli.decode.request import Completion, Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError
from slm_cli.progress import Progress, silent
from slm_cli.text.chat import Chat, ChatTemplate
from slm_cli.text.replies import TRAINING_DATE
from slm_cli.text.tokenizer import Tokenizer

_KERNELS_REPAID_FROM = 20_000_000  # parameters; a smaller model has answered before they would compile
_PROMPTS_AT_ONCE = 16  # keeps the KV cache smaller than the training that follows


def open_engine(
    config: ModelConfig, weights: Mapping[str, np.ndarray], tokenizer: Tokenizer, device: torch.device
) -> Engine:
    uses_kernels = device.type == "cpu" and count_parameters(config) >= _KERNELS_REPAID_FROM
    options = BackendOptions(
        "auto" if uses_kernels else "torch", str(device), threads=torch.get_num_threads()
    )
    return Engine(open_backend(options, config, weights), tokenizer, draft=True)


def user_prompts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Prompt]:
    """For each text, a conversation that opens with it, as training would render it."""
    template = ChatTemplate(tokenizer, TRAINING_DATE)
    return [
        Prompt(text, template.prompt_ids(Chat([{"role": "user", "content": text}])), is_turn=True)
        for text in texts
    ]


def user_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    [prompt] = user_prompts(tokenizer, [text])
    return prompt


def takes_questions(tokenizer: Tokenizer) -> bool:
    """Whether it has a chat template of its own, which accepts a user's message with nothing before it."""
    with suppress(SlmError):
        return bool(tokenizer.chat_template and user_prompt(tokenizer, "Hi"))
    return False


def answer(
    engine: Engine, prompts: Sequence[Prompt], max_new_tokens: int, progress: Progress = silent
) -> list[Completion]:
    sampling = Sampling(temperature=0, max_new_tokens=max_new_tokens)
    completions: list[Completion] = []
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        progress("Recording the starting model's answers", start, len(prompts))
        completions += engine.generate(prompts[start : start + _PROMPTS_AT_ONCE], sampling)
    return completions
