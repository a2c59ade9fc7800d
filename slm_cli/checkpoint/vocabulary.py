"""Which tokenizer a checkpoint goes with: the one given, the one inside, one beside it, or GPT-2's."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slm_cli.checkpoint.layouts import CYBERSLM, HF_LAYOUTS, LLAMA2C, Layout
from slm_cli.checkpoint.locate import Place
from slm_cli.errors import SlmError
from slm_cli.text.chat import CYBERSLM_TEMPLATE
from slm_cli.text.subword import HuggingFace, SentencePiece
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.tokenizer_config import apply_model_config
from slm_cli.text.vocabularies import folder_tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_FILES = ("tokenizer.json", "tokenizer.model", "meta.pkl")
_GPT2_SIZES = (50257, 50304)
_MAX_PADDING = 1024  # a nearby tokenizer that leaves more rows unused is some other model's


class NoTokenizer(SlmError):
    """Nothing says how this model's ids become text."""


@dataclass(frozen=True)
class Vocabulary:
    """All that is needed to find the tokenizer later: counting and inspecting never load it."""

    place: Place
    layout: Layout
    size: int
    inside: Tokenizer | None
    record: Mapping[Any, Any] = field(default_factory=dict)  # their model config
    training: Mapping[Any, Any] = field(default_factory=dict)  # nanoGPT's `config`, which names the data set

    def resolve(self, given: Tokenizer | None) -> Tokenizer:
        if self.inside:
            if given and (given.digest, given.size) != (self.inside.digest, self.inside.size):
                raise SlmError(
                    f"{self.place.name} is bound by its hash to the tokenizer {self.inside}, and the one "
                    f"given is {given}. Leave out --tokenizer."
                )
            tokenizer = self.inside
        else:
            tokenizer = self._with_habits(self._checked(given) if given else self._own() or self._nearby())
        if tokenizer.size > self.size:
            raise SlmError(
                f"The tokenizer {tokenizer} has more tokens than the {self.size:,} of {self.place.name}. "
                "Give the model's own with --tokenizer."
            )
        return tokenizer

    def _own(self) -> Tokenizer | None:
        return folder_tokenizer(self.place.folder) if "model_type" in self.record else None

    def _checked(self, given: Tokenizer) -> Tokenizer:
        """The tokenizer that the user named, unless the model is known to need another."""
        leaves_rows_unused = self.size - given.size >= _MAX_PADDING
        own = None
        with suppress(SlmError):  # a missing or damaged tokenizer is the very reason to name one
            own = self._own() or (self._nearby() if leaves_rows_unused else None)
        if own is None:
            if leaves_rows_unused:
                log.warning(
                    "The tokenizer %s covers only part of the %s tokens of %s. Check that it is the model's.",
                    given, f"{self.size:,}", self.place.name,
                )  # fmt: skip
            return given
        if not _same_tokens(own, given):
            raise SlmError(
                f"{self.place.name} was trained with its own tokenizer, {own}, and the one given is {given}, "
                "whose ids mean other text. Leave out --tokenizer."
            )
        if given.special_tokens or given.chat_template:
            return given  # such as an instruction-tuned model's, for its base model
        if given.size < own.size:
            return own
        settings = ("bos_id", "eos_id", "stop_ids", "chat_template", "special_tokens")
        return given.with_settings(**{name: getattr(own, name) for name in settings})

    def candidates(self) -> Iterator[Path]:
        """Tokenizer files near the checkpoint, nearest first."""
        file = self.place.file
        if file is None:
            return
        beside = [f"{file.stem}.tokenizer.model", *_FILES]
        if self.layout in HF_LAYOUTS:
            beside.append("merges.txt")
        yield from filter(None, map(self.place.find, beside))
        above = Path(os.path.normpath(file.absolute())).parent.parent  # of ../ckpt.pt too
        others = (*_FILES, f"data/{self.training.get('dataset')}/meta.pkl", f"data/tok{self.size}.model")
        for name in others:
            with suppress(OSError, ValueError):  # the data set's name need not be a valid path
                if (above / name).is_file():
                    yield above / name

    def _nearby(self) -> Tokenizer:
        passed = ""
        for path in self.candidates():
            tokenizer = load_tokenizer(path)
            if 0 <= self.size - tokenizer.size < _MAX_PADDING:
                log.info("Using the tokenizer %s.", path)
                return tokenizer
            passed = f" ({path} has {tokenizer.size:,} tokens)"
        if self.size in _GPT2_SIZES:
            return load_tokenizer("gpt2")
        raise NoTokenizer(
            f"{self.place.name} holds no tokenizer, and none for its {self.size:,} tokens "
            f"lies beside it{passed}. Add --tokenizer with gpt2, bytes, a SentencePiece .model, "
            "a tokenizer.json or a meta.pkl."
        )

    def _with_habits(self, tokenizer: Tokenizer) -> Tokenizer:
        """How the model's family starts and stops: CyberSLM with BOS, llama2.c with BOS at both ends."""
        if "model_type" in self.record and isinstance(tokenizer, HuggingFace | SentencePiece):
            if isinstance(tokenizer, SentencePiece) and not tokenizer.special_tokens:  # a lone .model file
                bos_id = tokenizer.processor.bos_id()
                tokenizer = tokenizer.with_settings(bos_id=bos_id if bos_id >= 0 else None)
            return apply_model_config(
                tokenizer, self.record, self.place.folder.read_json("generation_config.json")
            )
        if self.layout not in (CYBERSLM, LLAMA2C):
            return tokenizer
        starts = (tokenizer.controls[name] for name in ("<bos>", "<s>") if name in tokenizer.controls)
        bos_id = tokenizer.processor.bos_id() if isinstance(tokenizer, SentencePiece) else next(starts, -1)
        if bos_id < 0:
            return tokenizer
        if self.layout is LLAMA2C:
            return tokenizer.with_settings(bos_id=bos_id, stop_ids=(bos_id, *tokenizer.stop_ids))
        fine_tuned = "weight_tying" in self.record  # only the fine-tuning config spells it so
        template = CYBERSLM_TEMPLATE if fine_tuned else tokenizer.chat_template
        return tokenizer.with_settings(bos_id=bos_id, chat_template=template)


def _same_tokens(own: Tokenizer, other: Tokenizer) -> bool:
    """Whether each id of `own` that stands for text stands for the same text in `other`."""
    if (own.digest, own.size) == (other.digest, other.size):
        return True
    may_differ = {*own.controls.values(), own.unk_id, *(token["id"] for token in own.added_tokens)}
    return all(
        token < other.size and own.token_bytes(token) == other.token_bytes(token)
        for token in range(own.size)
        if token not in may_differ
    )
