"""The saves of a LoRA run. They hold only adapters, and the run folder holds one copy of their base.

Such a save is a native checkpoint whose tensors are those of `arch.adapters`. Its info has the entry
`adapter`, with the rank, alpha, and the name and digest of the base.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from slm_cli.arch.adapters import Lora, adapted_matrices, adapter_table, factor_names
from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.adapters.merge import AdaptedCheckpoint, RunAdapter, add_product
from slm_cli.checkpoint.containers.arrays import raw_bytes
from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.checkpoint.families.base import NATIVE
from slm_cli.checkpoint.locate import locate
from slm_cli.checkpoint.native import ADAPTER, describe, load_native, tokenizer_tensor, write_native
from slm_cli.checkpoint.weights import Checkpoint, Weights, export_tensors
from slm_cli.errors import SlmError
from slm_cli.files import atomic, without_home
from slm_cli.shell import quote
from slm_cli.text.tokenizer import Tokenizer

BASE_FILE = Path("base", "model.safetensors")
"""In a folder of its own, so that a run with no save yet does not open as its untrained base."""


def save_base(path: Path, config: ModelConfig, weights: Weights, tokenizer: Tokenizer) -> str:
    """Copy the base as it was stored, and return its digest."""
    digest = weights_digest(weights)
    tensors = export_tensors(weights, NATIVE.layout, config, None) | tokenizer_tensor(tokenizer)
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as draft:
        write_native(draft, describe(config, tokenizer, None, {"weights_digest": digest}), tensors)
    return digest


def weights_digest(weights: Weights) -> str:
    """The same for a model in any kind of file."""
    digest = xxhash.xxh3_64()
    for name in weights:
        digest.update(raw_bytes(weights[name]))
        weights.release(name)
    return digest.hexdigest()


def describe_adapter(lora: Lora, init_from: str, base_digest: str) -> dict[str, Any]:
    """The keys are the stored format, and never change."""
    location = locate(init_from)
    if location.file is None:
        name, is_transformers = init_from, location.transformers_config is not None
    else:
        is_transformers = location.is_transformers_folder
        name = str(location.file.parent.resolve() / ("" if is_transformers else location.file.name))
    return {
        "rank": lora.rank,
        "alpha": lora.alpha,
        "base_name": without_home(name),
        "base_is_transformers": is_transformers,
        "base_digest": base_digest,
    }


def stored_base(save: Checkpoint) -> Checkpoint:
    """The copy of the base that lies beside a save."""
    record, path = _record(save), Path(save.source).parent / BASE_FILE
    remedy = (
        f"Put the model back with: slm convert {quote(record['base_name'])} {quote(path)} --to slm --force"
    )
    if not path.is_file():
        raise SlmError(f"{save.source} holds only adapters, and their base, {path}, is missing. {remedy}")
    try:
        base = load_native(path)
    except DamagedCheckpoint:
        raise SlmError(f"{path}, the base of {save.source}, is damaged. {remedy}") from None
    if (base.info.get("weights_digest") or weights_digest(base.weights)) != record["base_digest"]:
        raise SlmError(f"{path} is not the model that {save.source} was trained on. {remedy}")
    return base


def with_base(save: Checkpoint, base: Checkpoint) -> AdaptedCheckpoint:
    """`save` as a whole model."""
    record = _record(save)
    lora = Lora(record["rank"], record["alpha"])
    shapes = {name: spec.shape for name, spec in adapter_table(base.config, lora.rank).items()}
    if {name: array.shape for name, array in save.tensors.items()} != shapes:
        raise SlmError(
            f"The adapters of {save.source} do not fit {base.source}. "
            f"They were trained on {record['base_name']}."
        )
    updates = {}
    for name in adapted_matrices(base.config):
        a, b = (save.tensors[factor] for factor in factor_names(name))
        updates[name] = partial(add_product, a=a, b=b, scale=lora.scale)
    info = {key: value for key, value in save.info.items() if key != ADAPTER}  # an export of it is whole
    base_name = os.path.expanduser(record["base_name"])  # noqa: PTH111 (it may be a hub id)
    whole = replace(save, family=base.family, tensors=base.tensors, info=info)
    return AdaptedCheckpoint(
        **vars(whole),
        base=base,
        updates=updates,
        run_adapter=RunAdapter(lora, save.tensors, base_name, record["base_is_transformers"]),
    )


def _record(save: Checkpoint) -> Mapping[str, Any]:
    return save.info[ADAPTER]
