"""Which tokenizer a checkpoint goes with: the one given, the one inside, one beside it, or GPT-2's."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slm_cli.checkpoint.containers.contents import read_json
from slm_cli.checkpoint.layouts import CYBERSLM, HF_LAYOUTS, LLAMA2C, Layout
from slm_cli.checkpoint.locate import Place
from slm_cli.errors import SlmError
from slm_cli.text.chat import CYBERSLM_TEMPLATE
from slm_cli.text.subword import HuggingFace, SentencePiece
from slm_cli.text.tokenizer import END_OF_TEXT, Tokenizer
from slm_cli.text.vocabularies import hf_tokenizer, load_tokenizer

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

    def resolve(self, given: str | None) -> Tokenizer:
        if self.inside:
            if given and (other := load_tokenizer(given)).digest != self.inside.digest:
                raise SlmError(
                    f"{self.place.name} is bound by its hash to the tokenizer {self.inside}, and {given} is "
                    f"{other}. Leave out --tokenizer."
                )
            tokenizer = self.inside
        else:
            tokenizer = self._with_habits(load_tokenizer(given) if given else self._nearby())
        if tokenizer.size > self.size:
            raise SlmError(
                f"The tokenizer {tokenizer} has more tokens than the {self.size:,} of {self.place.name}. "
                "Give the model's own with --tokenizer."
            )
        return tokenizer

    def candidates(self) -> Iterator[Path]:
        """Tokenizer files near the checkpoint, nearest first."""
        file = self.place.file
        own = [f"{file.stem}.tokenizer.model"] if file else []
        yield from filter(None, map(self.place.find, [*own, *_FILES[: None if file else 2]]))
        if self.layout in HF_LAYOUTS and (merges := self.place.find("merges.txt")):
            yield merges
        if file:
            above = Path(os.path.normpath(file.absolute())).parent.parent  # of ../ckpt.pt too
            others = (*_FILES, f"data/{self.training.get('dataset')}/meta.pkl", f"data/tok{self.size}.model")
            for name in others:
                with suppress(OSError, ValueError):  # the data set's name need not be a valid path
                    if (above / name).is_file():
                        yield above / name

    def _nearby(self) -> Tokenizer:
        passed = ""
        for path in self.candidates():
            tokenizer = self._load(path)
            own = "model_type" in self.record and path == self.place.find(path.name)
            if own or 0 <= self.size - tokenizer.size < _MAX_PADDING:
                if not own:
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

    def _load(self, path: Path) -> Tokenizer:
        if path.name != "merges.txt":
            if "model_type" in self.record:  # load_tokenizer reads these, so a hub model must fetch them
                self.place.find("tokenizer_config.json")
                self._optional("chat_template.jinja")
            return load_tokenizer(path)
        from tokenizers import ByteLevelBPETokenizer

        try:
            library = ByteLevelBPETokenizer(str(self.place.find("vocab.json")), str(path))
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise SlmError(
                f"{path} needs an intact vocab.json beside it ({error}). Add --tokenizer."
            ) from None
        library.add_special_tokens([END_OF_TEXT] if library.token_to_id(END_OF_TEXT) is not None else [])
        return hf_tokenizer(library.to_str().encode())

    def _optional(self, name: str) -> Path | None:
        with suppress(SlmError):  # a cached hub model opens offline, where absence cannot be confirmed
            return self.place.find(name)
        return None

    def _with_hf_settings(self, tokenizer: Tokenizer) -> Tokenizer:
        """Start and stop where transformers does."""
        generation, options = (
            read_json(path) if (path := self._optional(name)) else {}
            for name in ("generation_config.json", "tokenizer_config.json")
        )
        ends = generation.get("eos_token_id", self.record.get("eos_token_id"))
        ends = [tokenizer.eos_id, *(ends if isinstance(ends, list) else [ends])]
        stops = list(dict.fromkeys(end for end in ends if isinstance(end, int) and 0 <= end < tokenizer.size))
        bos_id = None
        if isinstance(tokenizer, HuggingFace) and (ids := tokenizer.library.encode("a").ids):
            bos_id = ids[0] if ids[:1] != tokenizer.encode("a")[:1] else None
        if bos_id is None and options.get("add_bos_token", isinstance(tokenizer, SentencePiece)):
            bos_id = self.record.get("bos_token_id")
        return tokenizer.with_settings(bos_id=bos_id, eos_id=next(iter(stops), None), stop_ids=stops)

    def _with_habits(self, tokenizer: Tokenizer) -> Tokenizer:
        """How the model's family starts and stops: CyberSLM with BOS, llama2.c with BOS at both ends."""
        if "model_type" in self.record and isinstance(tokenizer, HuggingFace | SentencePiece):
            return self._with_hf_settings(tokenizer)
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
