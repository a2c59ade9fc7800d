"""A folder that transformers loads with its stock classes."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.config import choose_family, write_transformers_config
from slm_cli.checkpoint.containers.safetensors import write_safetensors
from slm_cli.checkpoint.export.tokenizer_json import check_same_ids, tokenizer_definition
from slm_cli.checkpoint.families import TRANSFORMERS_FAMILIES, Family
from slm_cli.checkpoint.generation_config import write_sampling
from slm_cli.checkpoint.weights import Checkpoint, export_tensors
from slm_cli.errors import SlmError
from slm_cli.text.pipeline import Pipeline
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def write_hf(folder: Path, checkpoint: Checkpoint, dtype: np.dtype | None) -> ModelConfig:
    """Fill an existing folder. Returns the config that its weights have."""
    family, config = _choose_class(checkpoint)
    ids = write_text_files(folder, checkpoint, config)
    tensors = export_tensors(checkpoint.weights, family.layout, config, dtype)
    write_safetensors(folder / "model.safetensors", tensors)

    stored = [tensor.dtype.name for tensor in tensors.values()]
    # A GGUF file's fp16 matrices, beside its fp32 norms, do not mean that the model can run in fp16.
    run_in = "float32" if {"float16", "float32"} <= set(stored) else stored[0]
    dtypes = dict.fromkeys(("dtype", "torch_dtype"), run_in)
    _write_json(folder / "config.json", write_transformers_config(family, config) | ids | dtypes)
    if family.transformers and family.transformers.export_note:
        log.info("%s", family.transformers.export_note)
    return config


def _choose_class(checkpoint: Checkpoint) -> tuple[Family, ModelConfig]:
    """A model that came from transformers keeps its class. Another gets one that keeps its tokenizer."""
    candidates = sorted(TRANSFORMERS_FAMILIES, key=lambda family: family.name != checkpoint.family.name)
    family, config = choose_family(checkpoint.source, checkpoint.config, candidates, "transformers")
    assert family.transformers
    pattern = family.transformers.forced_pattern
    if not pattern or json.dumps(pattern) in json.dumps(
        tokenizer_definition(checkpoint.tokenizer).get("pre_tokenizer")
    ):
        return family, config
    if "model_type" not in checkpoint.their_config:
        candidates.remove(family)
        with suppress(SlmError):
            return choose_family(checkpoint.source, checkpoint.config, candidates, "transformers")
    log.warning(
        f"transformers 5's AutoTokenizer splits the text of every {family.title} model in its own way. "
        "Load this one's tokenizer with PreTrainedTokenizerFast."
    )
    return family, config


def write_text_files(folder: Path, checkpoint: Checkpoint, config: ModelConfig) -> dict[str, Any]:
    """The tokenizer and generation_config.json. Returns the special ids, as config.json names them."""
    tokenizer = checkpoint.tokenizer
    _write_tokenizer(folder, tokenizer, config)
    stops = list(tokenizer.stop_ids)
    ids = {  # null ones too, since each class has defaults of its own
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": stops if len(stops) > 1 else tokenizer.eos_id,
        # transformers never trains this row of the embedding, so it must have no other role.
        "pad_token_id": None if tokenizer.pad_id in (*stops, tokenizer.template_bos_id) else tokenizer.pad_id,
    }
    generation: dict[str, Any] = ids | {"pad_token_id": _pad_id(tokenizer)} | write_sampling(checkpoint.info)
    if config.vocab_size > tokenizer.size:  # ids without text are never sampled
        generation["suppress_tokens"] = list(range(tokenizer.size, config.vocab_size))
    _write_json(folder / "generation_config.json", generation)
    return ids


def _pad_id(tokenizer: Tokenizer) -> int | None:
    """transformers cannot batch without one, so a model that has none pads with its end token."""
    return tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, config: ModelConfig) -> None:
    definition = json.dumps(tokenizer_definition(tokenizer), ensure_ascii=False, separators=(",", ":"))
    (folder / "tokenizer.json").write_text(definition, "utf-8")
    pipeline = Pipeline((folder / "tokenizer.json").read_text("utf-8"))
    check_same_ids(tokenizer, pipeline, "transformers")
    if tokenizer.controls:
        example = next(iter(tokenizer.controls))
        log.warning(
            "transformers reads text such as %s as a control token, where slm keeps it as text.", example
        )

    roles = {
        "bos_token": tokenizer.template_bos_id,
        "eos_token": tokenizer.eos_id,
        "pad_token": _pad_id(tokenizer),
    }
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the named classes override parts of tokenizer.json
        "model_max_length": config.block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **tokenizer.special_tokens,
        **{role: pipeline.token(token) for role, token in roles.items() if token is not None},
        **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
    }
    _write_json(folder / "tokenizer_config.json", options)


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")
