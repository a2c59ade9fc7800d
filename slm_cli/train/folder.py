"""The run folder: one owner at a time, and a good checkpoint in it at every instant."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from slm_cli.checkpoint.native import DamagedCheckpoint, Native, load_native, save_native
from slm_cli.errors import SlmError
from slm_cli.files import clear_partials

log = logging.getLogger(__name__)

RUN_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "best.safetensors"
        self.incoming = path / "incoming.safetensors"  # a finished save that is not yet `latest`
        self.latest = path / "latest.safetensors"
        self.previous = path / "previous.safetensors"
        self.metrics = path / "metrics.jsonl"
        self._mark = path / ".slm-run"  # files of these names are ours; it is empty until the first save
        self._files = (self.best, self.incoming, self.latest, self.previous, self.metrics)
        self._damaged: list[Path] = []

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Hold the folder. The system releases the lock however the process ends."""
        if self.path.exists() and not self.path.is_dir():
            raise SlmError(f"{self.path} is a file, and a run needs a folder. Choose another --out.")
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".slm-lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise SlmError(
                f"Another slm train is using {self.path}. Wait for it, or choose another --out."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):
                if not self._mark.exists():  # nothing was started, so leave nothing behind
                    Path(lock.lock_file).unlink()
                    for folder in created:
                        folder.rmdir()
            lock.release()

    def last_save(self) -> Native | None:
        """The newest checkpoint that is whole. Changes nothing."""
        self._damaged = []
        for path in filter(Path.exists, (self.incoming, self.latest, self.previous)):
            try:
                return self._load(path)
            except DamagedCheckpoint:
                self._damaged.append(path)
        present = [path.name for path in self._files if path.exists()]
        if present and not self._mark.exists():
            raise SlmError(
                f"{self.path} already holds {present[0]}, but no run to resume. Choose another --out."
            )
        if not self._damaged and self.best.exists() and self._mark.read_text():
            raise SlmError(
                f"{self.latest} has been removed, so this run cannot resume, and starting again would "
                f"overwrite it. To train on, use --init-from {self.path} with another --out."
            )
        return None

    def best_save(self) -> Native | None:
        with suppress(DamagedCheckpoint):
            return self._load(self.best) if self.best.exists() else None
        log.warning("%s is damaged, and will be replaced by later weights.", self.best)
        return None

    def begin(self, saved: Native | None) -> None:
        """Clear what a crash left, and make `saved`, which `last_save` gave, the latest."""
        self._mark.write_text("saved\n" if saved else "")
        for path in self._files:
            clear_partials(path)
        for path in self._damaged:
            aside = path.replace(path.with_suffix(".damaged"))
            way_on = f"resuming from step {saved.step}" if saved else "no save is whole, so starting again"
            log.warning("%s is damaged (kept as %s); %s.", path, aside.name, way_on)
        if self.incoming.exists():
            self._rotate()

    def save_latest(self, write: Callable[[Path], None]) -> None:
        """The save before last goes only once the new one is safe."""
        write(self.incoming)
        self._rotate()
        if not self._mark.stat().st_size:
            self._mark.write_text("saved\n")

    def mend(self, saved: Native, has_best: bool) -> None:
        """Put right a finished run that was killed before its last rename, or has lost its best."""
        if self.incoming.exists():
            self.begin(saved)
        if not has_best:
            save_native(
                self.best, saved.config, saved.weights, saved.tokenizer, step=saved.step, info=saved.info
            )

    def _rotate(self) -> None:
        if self.latest.exists():
            self.latest.replace(self.previous)
        self.incoming.replace(self.latest)

    def _load(self, path: Path) -> Native:
        checkpoint = load_native(path)
        version = checkpoint.info.get("run_version")
        if version is None or (path != self.best and not checkpoint.state):
            raise SlmError(
                f"{path} is not a save of this run. Choose another --out; --init-from can start from it."
            )
        if version > RUN_VERSION:
            raise SlmError(f"{path} belongs to a run of a newer slm. Upgrade slm to resume it.")
        return checkpoint
