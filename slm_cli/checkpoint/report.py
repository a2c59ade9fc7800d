"""What a file is and why it will not load, for `inspect-ckpt` and `count-params`. Reads headers only."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slm_cli.arch import zoo
from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import parameters_by_component
from slm_cli.checkpoint.adapters.merge import AdaptedCheckpoint
from slm_cli.checkpoint.config import choose_family
from slm_cli.checkpoint.containers.arrays import as_stored, max_abs, release, storage_key, type_name
from slm_cli.checkpoint.containers.pickles import unsafe_entries
from slm_cli.checkpoint.containers.raw import (
    LOSS_KEYS,
    RawCheckpoint,
    numbers_in,
    strip_wrappers,
    wrapper_prefixes,
)
from slm_cli.checkpoint.families import FAMILIES, TRANSFORMERS_FAMILIES, Family
from slm_cli.checkpoint.locate import Location, locate
from slm_cli.checkpoint.native import (
    STATE,
    TOKENIZER_DATA,
    is_native,
    optimizer_state,
    read_description,
    verify,
)
from slm_cli.checkpoint.open import config_without_weights, identify, training_progress
from slm_cli.checkpoint.recognise import is_buffer, match_family
from slm_cli.checkpoint.training import describe_training
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.errors import SlmError, listed
from slm_cli.numbers import short_bytes
from slm_cli.settings import ConfigError

log = logging.getLogger(__name__)

Settings = Mapping[str, object] | None
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # stored, but not parameters
_FP16_OVERFLOW = 65520  # the least value that rounds to Inf
_CHUNK_VALUES = 1 << 16


@dataclass
class Report:
    file: str
    format: str
    layout: str | None = None  # whose tensor names it uses
    architecture: str | None = None
    parameters: int = 0
    components: dict[str, int] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    dtypes: dict[str, int] = field(default_factory=dict)  # how many tensors have each
    tied: list[list[str]] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)
    tokenizer: dict[str, Any] | None = None
    step: int | None = None
    losses: dict[str, float] = field(default_factory=dict)
    training: dict[str, Any] | None = None  # of a model that one of our runs made
    optimizer: str | None = None
    entries: list[str] = field(default_factory=list)  # what was saved beside the weights
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each keeps it from loading
    damaged: bool = False
    tensors: list[dict[str, Any]] | None = None


def inspect_checkpoint(
    ckpt: str,
    *,
    settings: Settings = None,
    tokenizer: str | None = None,
    tensors: bool = False,
    check: bool = False,
    base: str | None = None,
) -> Report:
    """`tensors` and `check` read every weight. Raises only if the container itself cannot be read."""
    location = locate(ckpt, base)
    raw = location.read()
    report = _container_facts(location, raw)
    if check:
        _read_everything(report, raw)
    with _collecting_errors(report.problems):
        if is_native(raw):
            report.training = describe_training(read_description(raw).get("info", {}))
        elif raw.format != "gguf":
            with _collecting_errors([]):  # identify says the same, or better
                report.layout = report.architecture = match_family(raw, location).family.name
        checkpoint = identify(location, raw, settings, tokenizer)
        _add_model(report, checkpoint)
        if is_native(raw):
            report.architecture = _architecture(checkpoint.config, report.training)
    if tensors:
        report.tensors = [
            {
                "name": name,
                "shape": list(array.shape),
                "dtype": type_name(array),
                **_measure_and_release(_statistics, array),
            }
            for name, array in raw.tensors.items()
        ]
    return report


def _architecture(config: ModelConfig, training: Mapping[str, Any] | None) -> str:
    """For our own format, which stores a config and no family: a preset, or else a published family.

    A preset shares its kind of block with published models, as CyberSLM does with Llama. So a model that was
    converted or fine-tuned takes the preset's name only if the preset's own code could have made it.
    """
    preset = zoo.family(config)
    if preset and training and "train.init_from" not in training["settings"]:
        return preset
    has_own_code = preset in FAMILIES and zoo.PRESETS[preset].norm_eps == config.norm_eps
    if preset and has_own_code and _exact_family(config, [FAMILIES[preset]]):
        return preset
    return _exact_family(config, [*TRANSFORMERS_FAMILIES, FAMILIES["nanogpt"]]) or preset or "custom"


def _exact_family(config: ModelConfig, candidates: list[Family]) -> str | None:
    with suppress(SlmError):
        family, as_written = choose_family("", config, candidates, "")
        if as_written == config:
            return family.name
    return None


def count_checkpoint(ckpt: str, settings: Settings = None, base: str | None = None) -> dict[str, int]:
    """Parameters by component: of the config, whether or not it loads, or else of the tensors."""
    location = locate(ckpt, base)
    with _collecting_errors([]):  # a hub model of a known family is counted without downloading its weights
        if config := config_without_weights(location, settings):
            return parameters_by_component(config)
    raw = location.read()
    problems: list[str] = []
    components = _stored_components(raw)
    with _collecting_errors(problems):
        checkpoint = identify(location, raw, settings)
        components = parameters_by_component(checkpoint.config)
        _ = checkpoint.weights
    for problem in problems:
        log.warning("It can be counted, but not loaded: %s", problem)
    return components


@contextmanager
def _collecting_errors(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except ConfigError:  # a mistyped --set is no problem of the file's
        raise
    except SlmError as error:
        problems.append(str(error))


def _measure_and_release(measure: Callable[[np.ndarray], Any], array: np.ndarray) -> Any:
    result = measure(np.asarray(array))
    release(array)
    return result


def _read_everything(report: Report, raw: RawCheckpoint) -> None:
    with _collecting_errors(report.problems):
        verify(raw)
    peaks = {
        name: _measure_and_release(max_abs, array)
        for name, array in raw.tensors.items()
        if not is_buffer(name)
    }
    if not_finite := [name for name, value in peaks.items() if not math.isfinite(value)]:
        report.problems.append(f"NaN or Inf in {listed(not_finite, 100)}. Use an earlier checkpoint.")
    if large := [name for name in _weights(raw) if _FP16_OVERFLOW <= peaks[name] < math.inf]:
        report.notes.append(
            f"Values in {listed(large, 100)} overflow fp16. Convert with --dtype bf16 or fp32."
        )
    report.damaged = bool(report.problems)


def _container_facts(location: Location, raw: RawCheckpoint) -> Report:
    report = Report(str(raw.path), raw.format, prefixes=wrapper_prefixes(raw.tensors))
    report.components = _stored_components(raw)
    report.parameters = sum(report.components.values())
    weights = _weights(raw)
    report.dtypes = dict(Counter(map(type_name, weights.values())))
    names = defaultdict(list)
    for name, array in weights.items():
        names[storage_key(as_stored(array))].append(name)
    report.tied = [group for group in names.values() if len(group) > 1]
    report.step, report.losses = training_progress(raw, location)
    if raw.state_dict_path and not is_native(raw):
        report.entries = [str(key) for key in raw.entries if key != raw.state_dict_path[0]]
    if state := optimizer_state(raw):
        report.optimizer = f"{len(state):,} tensors, {short_bytes(sum(array.nbytes for array in state))}"
    elif location.file and location.folder.find("optimizer.pt"):
        report.optimizer = "in optimizer.pt"
    if report.prefixes:
        report.notes.append(f"slm ignores the prefixes; `slm convert {location.name} clean.pt` strips them.")
    if unsafe := [f"{where} ({name})" for where, name in unsafe_entries(raw.entries)]:
        report.notes.append(
            f"Never imported or run: {listed(unsafe)}. "
            f"`slm convert {location.name} clean.pt --weights-only` leaves them out."
        )
    return report


def _weights(raw: RawCheckpoint) -> dict[str, np.ndarray]:
    extras = (STATE, TOKENIZER_DATA) if is_native(raw) else ()
    return {
        name: array
        for name, array in raw.tensors.items()
        if array.size and not is_buffer(name) and not name.startswith(extras)
    }


def _stored_components(raw: RawCheckpoint) -> dict[str, int]:
    """For any state dict: by the first part of each name that tells them apart, tied tensors once."""
    by_storage: dict[object, tuple[list[str], int]] = {}
    for name, array in _weights(raw).items():
        if not name.endswith(_STATISTICS):
            key = storage_key(as_stored(array))
            by_storage.setdefault(key, (strip_wrappers(name).split("."), array.size))
    have_one_root = len({parts[0] for parts, _ in by_storage.values()}) == 1
    depth = 2 if have_one_root else 1
    counts: Counter[str] = Counter()
    for parts, size in by_storage.values():
        counts[".".join(parts[:depth])] += size
    return dict(counts)


def _add_model(report: Report, checkpoint: Checkpoint) -> None:
    config, layout = checkpoint.config, checkpoint.family.layout
    report.layout = report.architecture = checkpoint.family.name
    report.config, report.step = config.to_stored(), checkpoint.step
    report.components = parameters_by_component(config)
    report.parameters = sum(report.components.values())
    if isinstance(checkpoint, AdaptedCheckpoint):
        report.notes.append(
            f"This is a LoRA adapter. It is merged into {checkpoint.base.source} when opened."
        )
    if checkpoint.prefix:
        report.prefixes.append(checkpoint.prefix)
    report.losses = numbers_in(checkpoint.info, LOSS_KEYS)
    if config.tied and not report.tied:
        report.tied = [[layout.embedding, layout.head]]
    with _collecting_errors(report.problems):
        _ = checkpoint.weights
    with _collecting_errors(report.problems):
        is_embedded = checkpoint.embedded_tokenizer is not None or report.format == "gguf"
        report.tokenizer = checkpoint.tokenizer.describe() | {"embedded": is_embedded}


def _statistics(array: np.ndarray) -> dict[str, float | None]:
    """Summed in fp64 chunks, so that memory stays small. What is not finite is null, as JSON needs."""
    if array.dtype.kind == "c" or not array.size:
        return dict.fromkeys(("mean", "std", "min", "max"))
    flat = array.ravel(order="K")
    total, total_of_squares, low, high = 0.0, 0.0, math.inf, -math.inf
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK_VALUES):
            chunk = flat[start : start + _CHUNK_VALUES].astype(np.float64)
            total += chunk.sum()
            total_of_squares += np.einsum("i,i", chunk, chunk)
            low, high = np.minimum(low, chunk.min()), np.maximum(high, chunk.max())
        mean = total / flat.size
        variance = np.maximum(total_of_squares / flat.size - mean**2, 0)
    found = {"mean": mean, "std": np.sqrt(variance), "min": low, "max": high}
    return {name: float(value) if math.isfinite(value) else None for name, value in found.items()}
