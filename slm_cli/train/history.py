"""What a run folder says of its run: the settings, the curve and the best loss. It needs no torch."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.training import train_settings
from slm_cli.errors import SlmError
from slm_cli.files import user_path
from slm_cli.recipe import FREE_SETTINGS, DataSection, Tables, build_recipe
from slm_cli.train.folder import RunFolder
from slm_cli.train.metrics import Row, read_rows
from slm_cli.train.older_runs import recorded_data
from slm_cli.train.recipe_file import stored_tables


@dataclass(frozen=True, eq=False)
class RunHistory:
    path: Path
    metrics: list[Row]
    """The rows of metrics.jsonl."""
    settings: dict[str, Any]
    """Those that decide what is learnt, by names such as "train.lr"."""
    info: Mapping[str, Any]
    """Of the newest save. Empty before the first."""

    def knows(self, setting: str) -> bool:
        """False if the folder does not record it. Otherwise, a setting that is absent was not used."""
        if setting in self.settings:
            return True
        if setting.startswith("data."):
            return "data.source" in self.settings
        return bool(self.info) and setting != "train.precision"

    def curve(self, name: str) -> list[Row]:
        """The rows that have a value such as "loss" or "val_loss"."""
        return [row for row in self.metrics if _is_number(row.get(name))]

    @property
    def best_val_loss(self) -> float | None:
        """The loss of `best.safetensors`, which is never that of step 0."""
        return self._best_row["val_loss"] if self._best_row else self.info.get("best_val_loss")

    @property
    def best_step(self) -> int | None:
        return self._best_row["step"] if self._best_row else None

    @property
    def bytes_per_token(self) -> float | None:
        """Of the text that validates. Unknown for older runs, and for DPO, whose loss is not per token."""
        return self.info.get("validation", {}).get("bytes_per_token")

    @property
    def bits_per_byte(self) -> float | None:
        if self.best_val_loss is None or not self.bytes_per_token:
            return None
        return self.best_val_loss / math.log(2) / self.bytes_per_token

    @property
    def is_held_out(self) -> bool:
        """False if the run validates on data that it trains on."""
        return self.info.get("validation", {}).get("is_held_out", self.settings.get("data.val_fraction") != 0)

    @property
    def steps(self) -> int | None:
        steps = self.settings.get("train.steps")
        return steps if isinstance(steps, int) else None  # an edited recipe may say "2k"

    @property
    def is_finished(self) -> bool:
        return self.steps is not None and self.step >= self.steps

    @property
    def step(self) -> int:
        return self._latest("step", self.info.get("step", 0))

    @property
    def tokens(self) -> int:
        return self._latest("tokens", self.info.get("step", 0) * self.settings.get("train.batch_tokens", 0))

    @property
    def seconds(self) -> float:
        """Spent training, validating and saving. Neither preparing the data nor a pause counts."""
        return self._latest("seconds", self.info.get("seconds", 0.0))

    @property
    def _best_row(self) -> Row | None:
        trained = [row for row in self.curve("val_loss") if row["step"]]
        return min(trained, key=lambda row: row["val_loss"], default=None)

    def _latest(self, name: str, saved: Any) -> Any:
        """A running job has rows beyond its last save, and a stopped one may have saved between two rows."""
        return max([saved, *(row[name] for row in self.curve(name))])


def read_run(path: str | Path) -> RunHistory:
    """The run may be unfinished, or still going on. Only the header of a save is read."""
    folder = RunFolder(user_path(path))
    if not folder.holds_run():
        raise SlmError(
            f"{path} is not a run folder. Give the folder that slm train wrote, such as runs/tiny."
        )
    save = folder.describe_last_save()
    recipe = _recipe_tables(folder)
    tables = _trained_tables(save) if save else recipe
    settings = _data_settings(recipe) | {
        f"{section}.{key}": value
        for section in ("model", "tokenizer", "train")
        for key, value in tables.get(section, {}).items()
        if key == "precision" or key not in (*FREE_SETTINGS, "preset")
    }
    run = RunHistory(folder.path, read_rows(folder.metrics)[0], settings, save["info"] if save else {})
    if run.steps and run.step > run.steps:  # it is being extended, and has not saved since
        settings["train.steps"] = recipe.get("train", {}).get("steps")
    return run


def data_settings(checkpoint: Path) -> dict[str, Any]:
    """The [data] of the run whose folder holds `checkpoint`. The file itself holds no paths to data."""
    folder = RunFolder(checkpoint.parent)
    is_its_save = checkpoint in (folder.best, folder.latest, folder.previous)
    return _data_settings(_recipe_tables(folder)) if is_its_save else {}


def _recipe_tables(folder: RunFolder) -> Tables:
    """If the recipe is missing or has been edited past reading, what else the folder records."""
    with suppress(SlmError):
        if folder.resolved_recipe.exists():
            tables = stored_tables(folder)
            build_recipe(str(folder.recipe), tables)  # raises for a value that is wrong
            return tables
    return {"data": recorded_data(folder.path)}


def _trained_tables(save: Mapping[str, Any]) -> Tables:
    """A save says what was really trained, even if the recipe has been edited since."""
    model, info = ModelConfig(**save["config"]).to_dict(), save["info"]
    tokenizer = {"kind": save["tokenizer"]["kind"], "vocab_size": model.pop("vocab_size")}
    precision = {"precision": info["precision"]} if "precision" in info else {}
    return {"model": model, "tokenizer": tokenizer, "train": train_settings(info) | precision}


def _data_settings(recipe: Tables) -> dict[str, Any]:
    """Those that are not at their defaults."""
    table = recipe.get("data", {})
    if isinstance(table.get("source"), str):
        table = table | {"source": [table["source"]]}
    return {f"data.{key}": value for key, value in table.items() if value != getattr(DataSection, key, None)}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
