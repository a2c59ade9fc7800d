"""What a run records of its validation data, so that its loss can be set beside another run's."""

from typing import Any

import numpy as np

from slm_cli.arch.config import IGNORED
from slm_cli.data.listing import MANIFEST
from slm_cli.data.sources import Source, hash_files, hash_values
from slm_cli.data.training import DataSpec, Validation
from slm_cli.train.plan import Plan


def describe_validation(plan: Plan) -> dict[str, Any]:
    """The keys are the stored format, and never change."""
    data, bytes_per_token = plan.data, None
    if plan.hparams.task != "dpo":
        bytes_per_token = sum(part.share * _bytes_per_token(plan, part) for part in data.validation)
    return {
        "text": _text_digest(data.spec),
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


def _text_digest(spec: DataSpec) -> str:
    """The same for runs that validate on the same text, whatever their vocabularies and contexts."""
    if spec.val_source:
        return hash_values([_source_digest(spec.val_source)], None)
    sources = [
        _source_digest(source.validation)
        if source.validation
        else (_source_digest(source), spec.val_fraction)
        for source in spec.sources
    ]
    total = sum(spec.weights or ())
    shares = [round(weight / total, 6) for weight in spec.weights] if spec.weights and sources[1:] else None
    return hash_values(sources, shares)


def _source_digest(source: Source) -> str:
    return hash_files([source.path / MANIFEST]) if source.is_prepared else source.fingerprint()
