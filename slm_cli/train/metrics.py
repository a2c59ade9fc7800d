"""metrics.jsonl, and the optional dashboards that get the same rows."""

import importlib
import json
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from slm_cli.errors import SlmError
from slm_cli.recipe import LogSection

Row = dict[str, Any]


def read_rows(path: Path, last_step: float = math.inf) -> tuple[list[Row], int]:
    """The rows up to `last_step`, and the offset at which they end. Other lines are passed over."""
    rows, end, offset = [], 0, 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        offset += len(line)
        with suppress(ValueError, KeyError, TypeError):  # torn by a crash, or edited
            row = json.loads(line)
            if row["step"] > last_step or not line.endswith(b"\n"):
                break
            rows.append(row)
            end = offset
    return rows, end


class Metrics(ExitStack):
    """Opening drops the rows after `last_step`: those steps were not saved, and will be run again."""

    def __init__(self, path: Path, last_step: int, section: LogSection) -> None:
        super().__init__()
        self.path = path
        self.rows, end = read_rows(path, last_step)
        self._sinks: list[Callable[[Row], None]] = []
        if section.tensorboard:
            self._add_tensorboard(last_step)
        if section.wandb:
            self._add_wandb(section.wandb)
        self._file = self.enter_context(path.open("ab", buffering=0))
        self._file.truncate(end)

    def write(self, row: Row) -> None:
        line = json.dumps(row, allow_nan=False).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise SlmError(
                f"Cannot write {self.path} ({error.strerror}). Free some space, then resume."
            ) from error
        self.rows.append(row)
        for sink in self._sinks:
            sink(row)

    def sync(self) -> None:
        """Call before a save, so that no checkpoint outlives the rows that lead to it."""
        os.fsync(self._file.fileno())

    def _add_tensorboard(self, last_step: int) -> None:
        module = _import_extra("torch.utils.tensorboard", "tensorboard")
        writer = self.enter_context(
            module.SummaryWriter(self.path.parent / "tensorboard", purge_step=last_step + 1)
        )

        def write(row: Row) -> None:
            by_source = {f"val_loss/{name}": loss for name, loss in row.get("val_loss_by_source", {}).items()}
            for name, value in (row | by_source).items():
                if name != "step" and isinstance(value, int | float):
                    writer.add_scalar(name, value, row["step"])

        self._sinks.append(write)

    def _add_wandb(self, project: str) -> None:
        folder = self.path.parent
        run = _import_extra("wandb", "wandb").init(project=project, group=folder.resolve().name, dir=folder)
        self.callback(run.finish)
        self._sinks.append(lambda row: run.log(row, step=row["step"]))


def _import_extra(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SlmError(
            f"log.{package} needs a package that is missing. Run: pip install {package}"
        ) from error
