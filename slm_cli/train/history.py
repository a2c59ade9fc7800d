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
from slm_cli.train.folder import RunFolder
from slm_cli.train.metrics import Row, read_rows
from slm_cli.train.recipe_file import recorded_tables


@dataclass(frozen=True)
class RunHistory:
    path: Path
    rows: list[Row]
    """Of metrics.jsonl."""
    settings: dict[str, Any]
    """Those that decide what is learnt, by names such as "train.lr"."""
    info: Mapping[str, Any]
    """Of the newest save. Empty before the first."""

    def curve(self, name: str) -> list[Row]:
        """The rows that have a value such as "loss" or "val_loss"."""
        return [row for row in self.rows if _is_number(row.get(name))]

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
        return self.settings.get("train.steps")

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
    settings = recorded_settings(folder, save)
    if save:  # it says what was really trained, even if the recipe has been edited since
        config = ModelConfig(**save["config"]).to_dict()
        settings = {
            name: value for name, value in settings.items() if name.startswith(("data.", "model.preset"))
        }
        settings |= {f"model.{key}": value for key, value in config.items() if key != "vocab_size"}
        settings |= {
            "tokenizer.kind": save["tokenizer"]["kind"],
            "tokenizer.vocab_size": config["vocab_size"],
        }
        settings |= {f"train.{key}": value for key, value in train_settings(save["info"]).items()}
        if "precision" in save["info"]:
            settings["train.precision"] = save["info"]["precision"]
    return RunHistory(folder.path, read_rows(folder.metrics)[0], settings, save["info"] if save else {})


def recorded_settings(folder: RunFolder, save: Mapping[str, Any] | None) -> dict[str, Any]:
    """The recipe's settings by their full names, or none if it has been edited past reading."""
    with suppress(SlmError):
        tables = recorded_tables(folder, save)
        return {
            f"{section}.{key}": value
            for section in ("model", "tokenizer", "data", "train")
            for key, value in tables.get(section, {}).items()
        }
    return {}


def data_settings(checkpoint: Path) -> dict[str, Any]:
    """The [data] of the run whose folder holds `checkpoint`. The file itself holds no paths to data."""
    folder = RunFolder(checkpoint.parent)
    if checkpoint not in (folder.best, folder.latest, folder.previous) or not folder.holds_run():
        return {}
    settings = recorded_settings(folder, folder.describe_last_save())
    return {name: value for name, value in settings.items() if name.startswith("data.")}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
