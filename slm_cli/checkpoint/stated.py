"""What a foreign checkpoint says about its model, in a config inside it or in a JSON file beside it."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from slm_cli.arch.config import parse_settings
from slm_cli.arch.zoo import PRESETS
from slm_cli.checkpoint.containers.contents import Contents
from slm_cli.checkpoint.containers.torch_files import nested_dicts
from slm_cli.checkpoint.hf_config import check_features, read_hf_config
from slm_cli.checkpoint.layouts import CYBERSLM, HF_LAYOUTS, SMOLGPT, Layout
from slm_cli.checkpoint.locate import Place
from slm_cli.errors import SlmError
from slm_cli.files import read_json
from slm_cli.settings import ConfigError

log = logging.getLogger(__name__)

_OUR_NAMES = ("n_head", "n_kv_head", "block_size", "rope_theta", "norm_eps")  # understood in any config
_FROM_HF = ("activation", "qkv_bias", "bias")


@dataclass(frozen=True)
class Stated:
    layout: Layout
    settings: dict[str, Any] = field(default_factory=dict)
    record: Mapping[Any, Any] = field(default_factory=dict)  # the config as they wrote it


def stated_settings(layout: Layout, contents: Contents, place: Place) -> Stated:
    inside = _best_record(layout, f"{contents.path}", contents.entries)
    if {*layout.needs} <= {*inside.settings, *layout.usual}:
        return inside
    for name in _sidecar_names(place):
        if path := place.find(name):
            beside = _best_record(layout, str(path), read_json(path))
            if beside.settings:
                if "model_type" not in beside.record:
                    log.info("Using the config %s.", path)
                return Stated(beside.layout, beside.settings | inside.settings, beside.record)
    return inside


def hf_settings(origin: str, config: Mapping[str, Any]) -> Stated:
    layout, record = read_hf_config(origin, config)
    settings = _translated(layout, record) | {name: record[name] for name in _FROM_HF}
    return Stated(layout, _parsed(origin, settings), record)


def _sidecar_names(place: Place) -> Iterator[str]:
    if place.file:
        stem = place.file.stem
        yield from (f"{stem}.json", f"{stem}_config.json", f"{stem}.config.json", f"{place.file.name}.json")
        yield "sft_config.json"
    yield "config.json"


def _best_record(layout: Layout, origin: str, root: Mapping[Any, Any]) -> Stated:
    """The dict that gives the most settings: `config`, `model_args`, Lightning's `hyper_parameters`..."""
    records = list(nested_dicts(root))
    if layout in HF_LAYOUTS:
        for _, record in records:
            if "model_type" in record:
                return hf_settings(origin, record)
    elif "architectures" in root:  # the config.json of a Hugging Face model in the same folder
        return Stated(layout)
    location, record = max(
        records, key=lambda found: (len(_translated(layout, found[1])), "model_args" in found[0])
    )
    settings = _translated(layout, record)
    if not settings:
        return Stated(layout)
    check_features(origin, layout, record)
    return Stated(layout, _parsed(origin, _defaults(layout, location, record) | settings), record)


def _translated(layout: Layout, record: Mapping[Any, Any]) -> dict[str, Any]:
    names = [("rope_theta", "rope_base"), *((name, name) for name in _OUR_NAMES)]
    names += [(ours, name) for ours, theirs in layout.keys.items() for name in theirs.split()]
    return {ours: record[theirs] for ours, theirs in names if record.get(theirs) is not None}


def _defaults(layout: Layout, location: tuple[Any, ...], record: Mapping[Any, Any]) -> dict[str, Any]:
    """What the model's own code takes when this very config leaves a setting out."""
    if layout is SMOLGPT and location == ("config",) and record and {*record} <= {*layout.keys.values()}:
        return {name: getattr(PRESETS["smolgpt"], name) for name in ("rope_theta", "block_size")}
    if layout is CYBERSLM and "num_heads" in record:  # the fine-tuning config has no such field
        return {"rope_theta": PRESETS["cyberslm"].rope_theta}
    return {}


def _parsed(origin: str, settings: Mapping[str, object]) -> dict[str, Any]:
    try:
        return parse_settings(settings)
    except ConfigError as error:
        raise SlmError(f"{origin} has a bad config: {error} Mend it there.") from None
