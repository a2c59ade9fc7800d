"""The run folder: one owner at a time, and a good checkpoint in it at every instant."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from slm_cli.checkpoint.adapters.runs import BASE_FILE
from slm_cli.checkpoint.containers.safetensors import read_safetensors
from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.checkpoint.native import is_native, load_native, read_description, save_native
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.errors import SlmError
from slm_cli.files import clear_partials
from slm_cli.recipe import has_notes, read_tables

log = logging.getLogger(__name__)

RUN_VERSION = 3
"""Version 2 adds `reading_version`, `data_decisions` and `trained_on` to a save's info.

Version 3 adds LoRA, whose saves hold only adapters; DPO; and to a fine-tuning run's state, what it has
learnt of its starting model (`Baseline`). These are optional in it: recipe.toml; a save's `precision`,
`epochs`, `validation` and `validation_windows`; and the data decisions `commits` and `window_bos`.
"""

# Windows refuses to rename, replace or remove a file that any process has open or memory-mapped.
_MAPPING_LOCKS_FILES = os.name == "nt"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "best.safetensors"
        self.incoming_best = path / "incoming-best.safetensors"  # a finished save that is not yet `best`
        self.incoming = path / "incoming.safetensors"  # a finished save that is not yet `latest`
        self.latest = path / "latest.safetensors"
        self.previous = path / "previous.safetensors"
        self.base = path / BASE_FILE  # of a LoRA run
        self.metrics = path / "metrics.jsonl"
        self.mark = path / ".slm-run"  # files of these names are ours; it is empty until the first save
        self.saves = (self.incoming, self.latest, self.previous, self.incoming_best, self.best)
        self._files = (*reversed(self.saves), self.metrics, self.base)
        self._lock_file = path / ".slm-lock"
        self._damaged: list[Path] = []

    @property
    def resolved_recipe(self) -> Path:
        """Where the run writes its settings: recipe.toml, unless the user has a file of that name there."""
        usual, spare = self.path / "recipe.toml", self.path / "recipe.resolved.toml"
        if spare.exists():
            return spare
        with suppress(SlmError):
            if not usual.exists() or has_notes(read_tables(usual)):
                return usual
        return spare

    @property
    def recipe(self) -> Path:
        """The recipe from which the folder resumes. An older run may have none."""
        resolved = self.resolved_recipe
        return resolved if resolved.exists() else self.path / "recipe.toml"

    def holds_run(self) -> bool:
        return self.mark.exists() or self.describe_last_save() is not None

    def describe_last_save(self) -> dict[str, Any] | None:
        """The config, tokenizer and info of the newest save, read from its header alone."""
        for path in self.saves:
            # A run that is going on may rename the file at any moment.
            with suppress(DamagedCheckpoint, FileNotFoundError, NotADirectoryError):
                raw = read_safetensors(path) if path.is_file() else None
                description = read_description(raw) if raw and is_native(raw) else {}
                if "run_version" in description.get("info", {}):
                    _check_version(path, description["info"]["run_version"])
                    return description
        return None

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Hold the folder. The system releases the lock however the process ends."""
        if self.path.exists() and not self.path.is_dir():
            raise SlmError(f"{self.path} is a file, and a run needs a folder. Choose another --out.")
        for path in (self.mark, self._lock_file, self.metrics, self.base.parent):
            if path.is_symlink():  # in a folder from someone else, it may lead to any file
                raise SlmError(
                    f"{path} is a link, and the run would overwrite what it leads to. "
                    "Replace it with a copy, or choose another --out."
                )
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._lock_file)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise SlmError(
                f"Another slm train is using {self.path}. Wait for it, or choose another --out."
            ) from None
        try:
            yield
        finally:
            unused = not self.mark.exists()  # nothing was started, so leave nothing behind
            if unused:
                with suppress(OSError):  # on Windows it is the release that removes the file
                    self._lock_file.unlink()
            lock.release()
            if unused:
                with suppress(OSError):
                    for folder in created:
                        folder.rmdir()

    def last_save(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Changes nothing."""
        self._damaged = []
        for path in filter(Path.exists, (self.incoming, self.latest, self.previous)):
            try:
                return self._load(path)
            except DamagedCheckpoint:
                self._damaged.append(path)
        present = [path.relative_to(self.path) for path in self._files if path.exists()]
        if present and not self.mark.exists():
            raise SlmError(
                f"{self.path} already holds {present[0]}, but no run to resume. Choose another --out."
            )
        if not self._damaged and self.best.exists() and self.mark.read_text():
            raise SlmError(
                f"{self.latest} has been removed, so this run cannot resume, and starting again would "
                f"overwrite it. To train on, use --init-from {self.path} with another --out."
            )
        return None

    def best_save(self) -> Checkpoint | None:
        """The checkpoint with the lowest held-out loss, if it is whole. Call it after `last_save`."""
        if self.incoming_best.exists():
            try:
                return self._load(self.incoming_best)
            except DamagedCheckpoint:
                self._damaged.append(self.incoming_best)
        with suppress(DamagedCheckpoint):
            return self._load(self.best) if self.best.exists() else None
        log.warning("%s is damaged, and will be replaced by later weights.", self.best)
        return None

    def begin(self, saved: Checkpoint | None) -> None:
        """Clear what a crash left, and make `saved`, which `last_save` gave, the latest."""
        self.mark.write_text("saved\n" if saved else "")
        for path in (*self._files, self.resolved_recipe):
            clear_partials(path)
        while self._damaged:
            path = self._damaged.pop(0)
            aside = path.replace(path.with_suffix(".damaged"))
            way_on = f"resuming from step {saved.step}" if saved else "no save is whole, so starting again"
            log.warning("%s is damaged (kept as %s); %s.", path, aside.name, way_on)
        self._rotate()

    def save_best(self, write: Callable[[Path], None]) -> None:
        write(self.incoming_best)
        self._rotate()

    def save_latest(self, write: Callable[[Path], None]) -> None:
        """The save before last goes only once the new one is safe."""
        write(self.incoming)
        self._rotate()
        if not self.mark.stat().st_size:
            self.mark.write_text("saved\n")

    def repair(self, saved: Checkpoint, has_best: bool) -> None:
        """Put right a finished run that was killed before its last rename, or has lost its best."""
        if self.incoming.exists() or self.incoming_best.exists():
            self.begin(saved)
        if not has_best:
            self.save_best(
                lambda path: save_native(
                    path, saved.config, saved.tensors, saved.tokenizer, step=saved.step, info=saved.info
                )
            )

    def _rotate(self) -> None:
        """Give finished saves their final names.

        On Windows that fails while another program, such as `slm chat`, has the older save open. The newer
        one then keeps its incoming name, from which a run resumes too, until the next call.
        """
        if self.incoming_best.exists():
            _rename_unless_open(self.incoming_best, self.best)
        if self.incoming.exists() and (
            not self.latest.exists() or _rename_unless_open(self.latest, self.previous)
        ):
            _rename_unless_open(self.incoming, self.latest)

    def _load(self, path: Path) -> Checkpoint:
        checkpoint = load_native(path)
        version = checkpoint.info.get("run_version")
        if version is None or (path not in (self.best, self.incoming_best) and not checkpoint.state):
            raise SlmError(
                f"{path} is not a save of this run. Choose another --out; --init-from can start from it."
            )
        _check_version(path, version)
        if not _MAPPING_LOCKS_FILES:
            return checkpoint
        return replace(  # with copies in place of the views, the mapping closes
            checkpoint,
            tensors={name: array.copy() for name, array in checkpoint.tensors.items()},
            state={name: array.copy() for name, array in checkpoint.state.items()},
        )


def _check_version(path: Path, version: int) -> None:
    if version > RUN_VERSION:
        raise SlmError(f"{path} belongs to a run of a newer slm. Upgrade slm to resume it.")


def _rename_unless_open(source: Path, target: Path) -> bool:
    try:
        source.replace(target)
    except PermissionError:
        if not _MAPPING_LOCKS_FILES:
            raise
        log.warning(
            "%s cannot become %s while another program has one of them open. Nothing is lost: it is renamed "
            "at the next save, or when you repeat this command.",
            source,
            target.name,
        )
        return False
    return True
