"""The sampling settings of generation_config.json, which a checkpoint keeps as `info["sampling"]`."""

from collections.abc import Mapping
from typing import Any

_RULES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """As entries of `info`. The values are checked when the model is loaded to generate."""
    sampling = {name: generation_config[name] for name in _RULES if generation_config.get(name) is not None}
    if generation_config.get("do_sample") is False:
        sampling["temperature"] = 0
    elif generation_config.get("do_sample"):
        sampling.setdefault("temperature", 1.0)  # as in transformers
    return {"sampling": sampling} if sampling else {}


def write_sampling(info: Mapping[str, Any]) -> dict[str, Any]:
    """As entries of generation_config.json."""
    sampling = dict(info.get("sampling", {}))
    if sampling.get("temperature") == 0:  # transformers refuses that, and warns of filters that greed ignores
        return {"do_sample": False} | {key: sampling[key] for key in sampling.keys() & {"repetition_penalty"}}
    return ({"do_sample": True} if "temperature" in sampling else {}) | sampling
