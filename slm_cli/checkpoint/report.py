"""What a file is and why it will not load, for `inspect-ckpt` and `count-params`. Reads headers only."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from slm_cli.arch.config import parse_settings
from slm_cli.arch.tensors import parameters_by_component
from slm_cli.arch.zoo import family
from slm_cli.checkpoint.containers.contents import Contents
from slm_cli.checkpoint.containers.mapped import release
from slm_cli.checkpoint.containers.pickles import unsafe_entries
from slm_cli.checkpoint.history import history, losses, optimizer_state
from slm_cli.checkpoint.infer import infer_config
from slm_cli.checkpoint.layouts import NATIVE
from slm_cli.checkpoint.locate import Place, locate, read_place
from slm_cli.checkpoint.native import STATE, TOKENIZER_DATA, is_native
from slm_cli.checkpoint.open import Checkpoint, identify, open_tokenizer, verify
from slm_cli.checkpoint.problems import listed
from slm_cli.checkpoint.recognise import is_buffer, recognise, unwrapped, wrappers
from slm_cli.checkpoint.stated import hf_settings
from slm_cli.checkpoint.values import identity, peak
from slm_cli.errors import SlmError
from slm_cli.files import read_json
from slm_cli.numbers import short_bytes
from slm_cli.settings import ConfigError

log = logging.getLogger(__name__)

Settings = Mapping[str, object] | None
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # stored, but not parameters
_FP16_OVERFLOW = 65520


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
) -> Report:
    """`tensors` and `check` read every weight. Raises only if the container itself cannot be read."""
    place = locate(ckpt)
    contents = read_place(place)
    report = _container_facts(place, contents)
    if check:
        _read_everything(report, contents)
    with _noting(report.problems):
        if not is_native(contents):
            with _noting([]):  # identify says the same, or better
                report.layout = report.architecture = recognise(contents).layout.name
        _add_model(report, identify(place, contents, settings), tokenizer)
    if tensors:
        report.tensors = [
            {
                "name": name,
                "shape": list(array.shape),
                "dtype": array.dtype.name,
                **_released(_statistics, array),
            }
            for name, array in contents.tensors.items()
        ]
    return report


def count_checkpoint(ckpt: str, settings: Settings = None) -> dict[str, int]:
    """Parameters by component: of the config, whether or not it loads, or else of the tensors."""
    place = locate(ckpt)
    if (
        place.file is None
        and (path := place.find("config.json"))
        and "model_type" in (stored := read_json(path))
    ):
        with _noting([]):  # a hub model is counted without downloading its weights
            stated = hf_settings(str(path), stored)
            config = infer_config(
                place.name, stated.layout, {}, stated.settings, parse_settings(settings or {})
            )
            return parameters_by_component(config)
    contents = read_place(place)
    problems: list[str] = []
    components = _stored_components(contents)
    with _noting(problems):
        checkpoint = identify(place, contents, settings)
        components = parameters_by_component(checkpoint.config)
        _ = checkpoint.weights
    for problem in problems:
        log.warning("It can be counted, but not loaded: %s", problem)
    return components


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except ConfigError:  # a mistyped --set is no problem of the file's
        raise
    except SlmError as error:
        problems.append(str(error))


def _released(measure: Callable[[np.ndarray], Any], array: np.ndarray) -> Any:
    result = measure(array)
    release(array)
    return result


def _read_everything(report: Report, contents: Contents) -> None:
    with _noting(report.problems):
        verify(contents)
    peaks = {name: _released(peak, array) for name, array in contents.tensors.items() if not is_buffer(name)}
    if poisoned := [name for name, value in peaks.items() if not math.isfinite(value)]:
        report.problems.append(f"NaN or Inf in {listed(poisoned, 100)}. Use an earlier checkpoint.")
    if large := [name for name in _weights(contents) if _FP16_OVERFLOW <= peaks[name] < math.inf]:
        report.notes.append(
            f"Values in {listed(large, 100)} overflow fp16. Convert with --dtype bf16 or fp32."
        )
    report.damaged = bool(report.problems)


def _container_facts(place: Place, contents: Contents) -> Report:
    report = Report(str(contents.path), contents.format, prefixes=wrappers(contents.tensors))
    report.components = _stored_components(contents)
    report.parameters = sum(report.components.values())
    weights = _weights(contents)
    report.dtypes = dict(Counter(array.dtype.name for array in weights.values()))
    names = defaultdict(list)
    for name, array in weights.items():
        names[identity(array)].append(name)
    report.tied = [group for group in names.values() if len(group) > 1]
    report.step, report.losses = history(contents, place)
    if contents.location and not is_native(contents):
        report.entries = [str(key) for key in contents.entries if key != contents.location[0]]
    if state := optimizer_state(contents):
        report.optimizer = f"{len(state):,} tensors, {short_bytes(sum(array.nbytes for array in state))}"
    elif place.file and place.find("optimizer.pt"):
        report.optimizer = "in optimizer.pt"
    if report.prefixes:
        report.notes.append(f"slm ignores the prefixes; `slm convert {place.name} clean.pt` strips them.")
    if unsafe := [f"{where} ({name})" for where, name in unsafe_entries(contents.entries)]:
        report.notes.append(
            f"Never imported or run: {listed(unsafe)}. "
            f"`slm convert {place.name} clean.pt --weights-only` leaves them out."
        )
    return report


def _weights(contents: Contents) -> dict[str, np.ndarray]:
    extras = (STATE, TOKENIZER_DATA) if is_native(contents) else ()
    return {
        name: array
        for name, array in contents.tensors.items()
        if array.size and not is_buffer(name) and not name.startswith(extras)
    }


def _stored_components(contents: Contents) -> dict[str, int]:
    """For any state dict: by the first part of each name that tells them apart, tied tensors once."""
    once = {
        identity(array): (unwrapped(name), array.size)
        for name, array in reversed(_weights(contents).items())
        if not name.endswith(_STATISTICS)
    }
    paths = [(name.split("."), size) for name, size in reversed(once.values())]
    depth = 1 + (len({path[0] for path, _ in paths}) == 1)
    counts: Counter[str] = Counter()
    for path, size in paths:
        counts[".".join(path[:depth])] += size
    return dict(counts)


def _add_model(report: Report, checkpoint: Checkpoint, given: str | None) -> None:
    config, layout = checkpoint.config, checkpoint.layout
    report.layout = layout.name
    report.architecture = (family(config) or "custom") if layout is NATIVE else layout.name
    report.config, report.step = asdict(config), checkpoint.step
    report.components = parameters_by_component(config)
    report.parameters = sum(report.components.values())
    report.prefixes += [checkpoint.prefix] * bool(checkpoint.prefix)
    report.losses = losses(checkpoint.info)
    if config.tied and not report.tied:
        report.tied = [[*layout.theirs("embed.weight"), *layout.theirs("head.weight")]]
    with _noting(report.problems):
        _ = checkpoint.weights
    with _noting(report.problems):
        tokenizer = checkpoint.vocabulary.resolve(open_tokenizer(given) if given else None)
        report.tokenizer = tokenizer.describe() | {"embedded": checkpoint.vocabulary.inside is not None}


def _statistics(array: np.ndarray) -> dict[str, float | None]:
    """In pieces, so that memory stays small. What is not finite is null, as JSON needs."""
    flat, total, squares, low, high = array.ravel(order="K"), 0.0, 0.0, math.inf, -math.inf
    with np.errstate(all="ignore"):
        for start in range(0, 0 if array.dtype.kind == "c" else flat.size, 1 << 16):
            piece = flat[start : start + (1 << 16)].astype(np.float64)
            total, squares = total + piece.sum(), squares + np.einsum("i,i", piece, piece)
            low, high = np.minimum(low, piece.min()), np.maximum(high, piece.max())
        mean = np.float64(total) / flat.size
        found = {"mean": mean, "std": np.sqrt(np.maximum(np.float64(squares) / flat.size - mean**2, 0))}
    return {
        name: float(value) if math.isfinite(value) else None
        for name, value in (found | {"min": low, "max": high}).items()
    }
