"""What makes a run the same run, and the refusal when a folder holds another."""

from collections.abc import Callable
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.native import Checkpoint
from slm_cli.data.sources import hash_values
from slm_cli.errors import SlmError
from slm_cli.files import user_path
from slm_cli.recipe import Recipe, TrainSection
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.train.hyperparameters import Hyperparameters

Identity = dict[str, Any]

# The [train] keys that change what is learnt.
_DEFINING = (
    "batch_tokens", "context", "optimizer", "lr", "weight_decay", "grad_clip", "warmup_steps", "schedule",
    "decay_fraction", "final_lr_fraction", "seed", "eval_tokens", "init_from", "embedding_decay", "average",
    "task", "beta", "lora_rank", "lora_alpha", "rehearsal", "freeze_embeddings",
)  # fmt: skip


def identify(
    recipe: Recipe, config: ModelConfig, tokenizer: Tokenizer | None = None, data_digest: str = ""
) -> Identity:
    """As much as is known so far. The tokenizer and the data go by their digests, so files may move."""
    identity = {f"model.{key}": value for key, value in config.to_dict().items()}
    identity["model.dropout"] = recipe.model.get("dropout", "auto")
    identity |= {f"train.{key}": getattr(recipe.train, key) for key in _DEFINING}
    if tokenizer:
        identity["tokenizer"] = f"{tokenizer.kind} {tokenizer.digest[:16]}"
    if data_digest:
        identity["data"] = data_digest[:16]
    return identity


def tokenizer_request(recipe: Recipe) -> str:
    """A digest of how the tokenizer was asked for. While that stays, a resume needs only its saved copy."""
    return hash_values(
        {key: getattr(recipe.tokenizer, key) for key in ("kind", "vocab_size", "path", "words")}
    )


def refuse_changes(
    recipe: Recipe, saved: Checkpoint, now: Identity, changed_files: Callable[[], list[str]] = list
) -> None:
    # The config supplies the settings that did not exist when the run was saved.
    before = {f"model.{key}": value for key, value in saved.config.to_dict().items()} | saved.info["identity"]
    chosen = _chosen(saved)
    if saved.info["run_version"] == 1:  # it had these values where a run now has "auto"
        defaults = {"train.weight_decay": 0.1, "model.dropout": 0.0}
        before |= {key: "auto" for key, value in defaults.items() if before[key] == value}
        before |= {"train.embedding_decay": "auto", "train.average": "auto"}
    if saved.info["run_version"] <= 2:  # it had Muon where a run now has "auto", and none of the later keys
        before |= {"train.optimizer": "auto"} if before["train.optimizer"] == "muon" else {}
        before = {f"train.{key}": getattr(TrainSection(), key) for key in _DEFINING} | before
    origins = before["train.init_from"], now["train.init_from"]
    if all(origins) and len({user_path(origin).resolve() for origin in origins}) == 1:
        del before["train.init_from"]  # another spelling of the same path
    changes = []
    for key, value in now.items():
        if before.get(key, value) == value or (key in chosen and chosen[key] == value):
            continue
        if key == "data":
            causes = changed_files() or [
                "the text, or a setting under [data] such as data.val_fraction, differs"
            ]
            changes += [f"data: {cause}" for cause in causes]
        else:
            changes.append(f"{key}: {_show(before[key])} before, {_show(value)} now")
    if changes:
        raise different_run(recipe, changes)


def _chosen(saved: Checkpoint) -> Identity:
    """The values that the run trains with. Writing one out in place of its default changes nothing."""
    hparams = Hyperparameters.from_stored(saved.info["tuning"])
    chosen = {f"train.{key}": getattr(hparams, key) for key in _DEFINING if hasattr(hparams, key)}
    return chosen | {"model.dropout": saved.config.dropout}


def different_run(recipe: Recipe, changes: list[str]) -> SlmError:
    listed = "".join(f"\n  {change}" for change in changes)
    return SlmError(
        f"{recipe.out} holds a different run:{listed}\n"
        "Undo the change to resume it, or choose another --out; --init-from can start from its weights."
    )


def _show(value: object) -> str:
    return "unset" if value is None else str(value)
