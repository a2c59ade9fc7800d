"""LoRA adapters as the PEFT library stores them: adapter_config.json and adapter_model.safetensors.

A tensor is named `base_model.model.MODULE.lora_A.weight`, after a module of the model in transformers. Where
that has Q, K and V apart and we have them fused, each of its modules is some rows of our tensor.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from slm_cli.arch.adapters import adapted_matrices, factor_names
from slm_cli.checkpoint.adapters.merge import AdaptedCheckpoint, RunAdapter, Update, add_product
from slm_cli.checkpoint.config import choose_family
from slm_cli.checkpoint.containers.arrays import LazyTensor, contiguous, is_float, same_values
from slm_cli.checkpoint.containers.safetensors import read_safetensors, write_safetensors
from slm_cli.checkpoint.errors import ReadBackFailed
from slm_cli.checkpoint.families import TRANSFORMERS_FAMILIES
from slm_cli.checkpoint.families.base import Layout, Tensors
from slm_cli.checkpoint.locate import PEFT_CONFIG, PEFT_FILES, Location
from slm_cli.checkpoint.weights import Checkpoint, Part, parts_by_tensor
from slm_cli.errors import SlmError, listed
from slm_cli.files import user_path
from slm_cli.shell import quote
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import folder_tokenizer

log = logging.getLogger(__name__)

_PREFIX = "base_model.model."
_KEY = re.compile(
    rf"(?:{re.escape(_PREFIX)})?(?P<module>.+?)\."
    r"(?:(?P<factor>lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector)(?:\.weight)?"
    r"|(?:base_layer\.)?(?P<whole>weight|bias))"
)
_UNSUPPORTED = (
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias",
    "target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_MERGE_ELSEWHERE = "Merge it with PEFT's merge_and_unload(), and give the saved folder."


class PeftConfig(msgspec.Struct):
    """What merging needs of adapter_config.json. A rank is read from the shapes."""

    base_model_name_or_path: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(alphas, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


class _Change(NamedTuple):
    """What an adapter does to one of their tensors."""

    part: Part
    replacement: np.ndarray | None  # as `modules_to_save` and trained biases give
    factors: tuple[np.ndarray, np.ndarray] | None  # A and B, for the tensor as [outputs, inputs]
    scale: float
    magnitudes: np.ndarray | None  # DoRA's length of each output's weights


def read_peft_config(location: Location) -> PeftConfig:
    fields, name = location.folder.read_json(PEFT_CONFIG), location.folder.name
    if not fields:
        raise SlmError(f"{location.name} is an adapter, and {PEFT_CONFIG} is not beside it. Download it too.")
    used = [key for key in _UNSUPPORTED if fields.get(key)]
    if fields.get("peft_type") != "LORA":
        used.append(f"the method {fields.get('peft_type')}")
    if fields.get("task_type") not in (None, "CAUSAL_LM"):
        used.append(f"the task {fields['task_type']}")
    if (init := fields.get("init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
        used.append(f"the initialisation {init}, which changes the base too")
    if used:
        raise SlmError(f"slm cannot merge {name}, which uses {listed(used)}. {_MERGE_ELSEWHERE}")
    try:
        config = msgspec.convert(fields, PeftConfig)
        config.scale("", 1)  # compiles the patterns
    except (msgspec.ValidationError, re.error) as error:
        raise SlmError(f"The {PEFT_CONFIG} of {name} is wrong: {error}. Mend the file.") from None
    return config


def base_name(location: Location, config: PeftConfig) -> str:
    """The base that the adapter names. A relative path may start at the adapter's own folder."""
    name, folder = config.base_model_name_or_path, location.folder.path
    if not name:
        raise SlmError(f"{location.folder.name} is an adapter that names no base model. Give it with --base.")
    return (
        str(folder / name) if folder and not user_path(name).exists() and (folder / name).exists() else name
    )


def with_peft_adapter(
    location: Location, tensors: Tensors, peft: PeftConfig, base: Checkpoint
) -> AdaptedCheckpoint:
    layout, config = _transformers_layout(base), base.config
    entries = _entries_by_tensor(tensors, layout)
    if layout.embedding in entries or layout.head in entries:  # PEFT adapts each of the two by itself
        embedding = entries.get(layout.embedding, {}).get("whole")
        rows = len(embedding) if embedding is not None and embedding.ndim == 2 else config.vocab_size
        config = replace(config, tied=False, vocab_size=rows)

    updates: dict[str, Update] = {}
    misfits = []
    for name, parts in parts_by_tensor(layout, config).items():
        changes = []
        for part in parts:
            entry = entries.pop(part.name, {})
            is_resized = config.vocab_size != base.config.vocab_size and part.name == layout.head
            if not _fits(entry, part) or (is_resized and "whole" not in entry):
                misfits.append(part.name)
            elif entry:
                changes.append(_change(entry, part, peft))
        if changes:
            updates[name] = partial(_apply, changes=changes, rows=parts[-1].rows.stop)
    if misfits or entries or not updates:
        raise SlmError(
            f"The adapter {location.name} does not fit {base.source}: "
            f"{listed([*misfits, *entries]) or 'it holds no tensors'}. Give its own base with --base."
        )
    info = {key: base.info[key] for key in base.info.keys() & {"sampling", "trained_on"}}
    tokenizer = partial(_tokenizer, location, base, config.vocab_size)
    return AdaptedCheckpoint(
        location.name,
        base.family,
        config,
        base.tensors,
        None,
        info,
        find_tokenizer=tokenizer,
        base=base,
        updates=updates,
    )


def _transformers_layout(checkpoint: Checkpoint) -> Layout:
    return choose_family(checkpoint.source, checkpoint.config, TRANSFORMERS_FAMILIES, "PEFT")[0].layout


def _entries_by_tensor(tensors: Tensors, layout: Layout) -> dict[str, dict[str, np.ndarray]]:
    """For each of their tensors: its factors, and "whole" if the adapter replaces it."""
    entries: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, array in tensors.items():
        match = _KEY.fullmatch(key)
        name = f"{match['module']}.{match['whole'] or 'weight'}" if match else key
        name = layout.head if name == layout.head_alias else name
        entries[name][(match and match["factor"]) or "whole"] = array
    return entries


def _factors(entry: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    if "lora_A" in entry and "lora_B" in entry:
        return entry["lora_A"], entry["lora_B"]
    if "lora_embedding_A" in entry and "lora_embedding_B" in entry:  # there the tokens are the inputs
        return entry["lora_embedding_B"].T, entry["lora_embedding_A"].T
    return None


def _fits(entry: Mapping[str, np.ndarray], part: Part) -> bool:
    if not all(is_float(array.dtype) for array in entry.values()):
        return False
    if "whole" in entry and entry["whole"].shape != part.shape:
        return False
    if not (factors := _factors(entry)):
        return entry.keys() <= {"whole"}
    (a, b), shape = factors, part.shape[::-1] if part.transposed else part.shape
    magnitudes = entry.get("lora_magnitude_vector")
    if magnitudes is not None and ("lora_A" not in entry or magnitudes.shape != shape[:1]):
        return False
    return a.ndim == b.ndim == 2 and 0 < len(a) == b.shape[1] and (len(b), a.shape[1]) == shape


def _change(entry: Mapping[str, np.ndarray], part: Part, peft: PeftConfig) -> _Change:
    factors = _factors(entry)
    scale = peft.scale(part.name.rpartition(".")[0], len(factors[0])) if factors else 0.0
    return _Change(part, entry.get("whole"), factors, scale, entry.get("lora_magnitude_vector"))


def _apply(ours: np.ndarray, changes: list[_Change], rows: int) -> np.ndarray:
    """`rows` differs from the base's only for a vocabulary that was resized, which is replaced whole."""
    if len(ours) != rows:
        ours = np.empty((rows, *ours.shape[1:]), np.float32)
    for part, replacement, factors, scale, magnitudes in changes:
        weight = ours[part.rows]
        if replacement is not None:
            weight[:] = part.to_ours(replacement.astype(np.float32))
        if factors:
            a, b = factors
            add_product(weight, a, _in_our_order(part, b), scale)
        if magnitudes is not None:
            lengths = _in_our_order(part, magnitudes[:, None]).astype(np.float32)
            weight *= lengths / np.linalg.norm(weight, axis=1, keepdims=True)
    return ours


def _in_our_order(part: Part, by_output: np.ndarray) -> np.ndarray:
    """B has a row for each output, even where the matrix itself is stored transposed."""
    return replace(part, transposed=False).to_ours(by_output)


def _tokenizer(location: Location, base: Checkpoint, vocab_size: int) -> Tokenizer:
    """Fine-tuning often adds a chat template and a stop token, and sometimes more tokens."""
    own = folder_tokenizer(location.folder)
    if own is None:
        return base.tokenizer
    if own.size > vocab_size:
        raise SlmError(
            f"The tokenizer of {location.folder.name} has more tokens than the {vocab_size:,} of its model. "
            "Give the base that it was trained on with --base."
        )
    tokenizer = base.tokenizer if own.size == base.tokenizer.size else own
    return tokenizer.with_settings(
        chat_template=own.chat_template or base.tokenizer.chat_template,
        stop_ids=tuple(dict.fromkeys([*base.tokenizer.stop_ids, *own.stop_ids])),
    )


def write_peft(folder: Path, checkpoint: Checkpoint, dtype: np.dtype | None) -> None:
    """Fill an existing folder with the adapter of a LoRA run, and its tokenizer."""
    from slm_cli.checkpoint.export.hf import write_text_files

    if not (isinstance(checkpoint, AdaptedCheckpoint) and (adapter := checkpoint.run_adapter)):
        raise SlmError(
            f"{checkpoint.source} is not the save of a LoRA run, so there is no adapter to write. "
            "Train with --set train.lora_rank=16, or write the whole model with --to hf."
        )
    layout, config = _transformers_layout(checkpoint), checkpoint.config
    parts, arrays, modules = parts_by_tensor(layout, config), {}, set()
    for name in adapted_matrices(config):
        a, b = (adapter.factors[factor] for factor in factor_names(name))
        for part in parts[name]:
            module = part.name.removesuffix(".weight")
            modules.add(module.rpartition(".")[2])
            arrays[f"{_PREFIX}{module}.lora_A.weight"] = a
            arrays[f"{_PREFIX}{module}.lora_B.weight"] = replace(part, transposed=False).to_theirs(
                b[part.rows]
            )
    tensors = {name: LazyTensor.of(name, contiguous(array), dtype) for name, array in arrays.items()}
    path = folder / PEFT_FILES[0]
    write_safetensors(path, tensors)
    written = read_safetensors(path).tensors
    for name, tensor in tensors.items():
        if not same_values(written[name], tensor.make()):
            raise ReadBackFailed(path, name)

    alpha = adapter.lora.alpha
    fields: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _base_for_peft(adapter, checkpoint.base),
        "r": adapter.lora.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "target_modules": sorted(modules),
        "fan_in_fan_out": layout.transposed,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    (folder / PEFT_CONFIG).write_text(json.dumps(fields, indent=2) + "\n")
    write_text_files(folder, checkpoint, config)


def _base_for_peft(adapter: RunAdapter, copy: Checkpoint) -> str:
    """The model that the run started from if transformers loads that, and otherwise the run's copy of it."""
    name = adapter.base_name
    if adapter.is_base_transformers and (not Path(name).is_absolute() or Path(name).exists()):
        return name
    path = Path(copy.source).resolve()
    log.warning(
        "transformers cannot load this adapter's base as it is. Write it with `slm convert %s FOLDER`, and "
        "give that model to PeftModel.from_pretrained.",
        quote(path),
    )
    return str(path)
