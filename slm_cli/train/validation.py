"""What a run records of its validation data, so that its loss can be set beside another run's."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from slm_cli.arch.config import IGNORED
from slm_cli.data.listing import MANIFEST
from slm_cli.data.sources import Source, hash_files, hash_values
from slm_cli.data.spec import DataSpec
from slm_cli.data.training import Validation
from slm_cli.train.plan import Plan

_FILES_OPENED, _OPENING_BYTES = 16, 1 << 14


def describe_validation(plan: Plan) -> dict[str, Any]:
    """The keys are the stored format, and never change."""
    data, bytes_per_token = plan.data, None
    if plan.hparams.task != "dpo":
        bytes_per_token = sum(part.share * _bytes_per_token(plan, part) for part in data.validation)
    return {
        "data": _data_digest(data.spec),
        "is_held_out": data.is_held_out,
        "bytes_per_token": bytes_per_token,
    }


def _bytes_per_token(plan: Plan, part: Validation) -> float:
    """Over exactly the tokens that are scored."""
    counts = np.zeros(plan.config.vocab_size, np.int64)
    for batch in plan.validation_batches(part):
        counts += np.bincount(batch.targets[batch.targets != IGNORED], minlength=len(counts))
    token_bytes = plan.data.tokenizer.token_bytes
    total = sum(int(counts[token]) * len(token_bytes(token)) for token in np.flatnonzero(counts).tolist())
    return total / max(1, int(counts.sum()))


def _data_digest(spec: DataSpec) -> str:
    """The same for runs whose validation text is drawn from the same data, whichever sample each drew."""
    if spec.val_source:
        return hash_values([_source_digest(spec.val_source)], None)
    sources = [_source_digest(source.validation or source) for source in spec.sources]
    total = sum(spec.weights or ())
    shares = [round(weight / total, 6) for weight in spec.weights] if spec.weights and sources[1:] else None
    return hash_values(sources, shares)


def _source_digest(source: Source) -> str:
    """A run may read only excerpts of a large source, so this goes by its files' sizes and a few openings."""
    if source.is_prepared:
        return hash_files([source.path / MANIFEST])
    if source.is_stream:
        return hash_values(str(source), source.text_field)
    files = (replace(source, sample=None) if source.sample else source).files
    openings = []
    for path in files[:: math.ceil(len(files) / _FILES_OPENED)]:
        with path.open("rb") as file:
            openings.append(file.read(_OPENING_BYTES))
    return hash_values([path.stat().st_size for path in files], openings, source.text_field)
