"""How one of our checkpoints was trained, as its info records it, under the names that recipes use."""

import json
from collections.abc import Mapping
from typing import Any

_SAME_NAME = (
    "context", "task", "optimizer", "lr", "warmup_steps", "schedule", "decay_fraction",
    "final_lr_fraction", "weight_decay", "embedding_decay", "average", "grad_clip", "seed",
)  # fmt: skip
_BEFORE_THEY_EXISTED = {"task": "sft", "embedding_decay": 0.0, "average": 0.0}


def train_settings(info: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of [train] that decide what a run learns, as resolved. Those that do not apply are absent."""
    stored = _BEFORE_THEY_EXISTED | info["tuning"]
    settings = {
        "steps": int(stored["steps"]),
        "batch_tokens": int(stored["sequences"]) * int(stored["context"]),
        **{key: stored[key] for key in _SAME_NAME},
        "eval_tokens": int(stored["eval_sequences"]) * int(stored["context"]),
    }
    identity = info["identity"]
    if not identity["train.init_from"]:
        return settings
    settings["init_from"] = identity["train.init_from"]
    if identity.get("train.base"):
        settings["base"] = identity["train.base"]
    if stored["task"] == "dpo":
        settings["beta"] = stored["beta"]
    else:
        settings["rehearsal"] = stored.get("rehearsal", 0.0)
    settings["lora_rank"] = stored.get("lora_rank", 0)
    if settings["lora_rank"]:
        settings["lora_alpha"] = stored["lora_alpha"]
    else:
        settings["freeze_embeddings"] = stored.get("freeze_embeddings", False)
    return settings


def describe_training(info: Mapping[str, Any]) -> dict[str, Any] | None:
    """For `inspect-ckpt`. None for a model that no run of slm made. Older saves lack some of the facts."""
    try:
        settings = train_settings(info)
        training = {
            "recipe": str(info["recipe"]),
            "step": int(info["step"]),
            "tokens": int(info["step"]) * settings["batch_tokens"],
            "epochs": float(info["epochs"]) * info["step"] / settings["steps"] if "epochs" in info else None,
            "seconds": float(info["seconds"]),
            "device": info.get("device"),
            "processes": int(info["ranks"]),
            "precision": info.get("precision"),
            "is_average": bool(info.get("is_average")),
            "is_held_out": info.get("validation", {}).get("is_held_out"),
            "settings": {f"train.{key}": value for key, value in settings.items()},
        }
        json.dumps(training, allow_nan=False)
        return training
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):  # a file from anywhere
        return None
