"""`slm_cli.fit` and the run that it returns."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from slm_cli.api.arguments import Paths, StrPath, one_path, path_list
from slm_cli.api.display import Display, open_display
from slm_cli.errors import SlmError, UsageError
from slm_cli.recipe import Assignment, Recipe
from slm_cli.train.callback import BeforeAfter, Callback, RunEstimate, TrainResult
from slm_cli.train.history import RunHistory, read_run
from slm_cli.train.ranks import read_ranks
from slm_cli.train.recipe_file import open_recipe, option_assignments
from slm_cli.train.summary import describe_ending, loss_name

_REFRESH_SECONDS = 0.5
_OMP_PAUSE_SOFT = 1  # from omp.h


@dataclass(frozen=True, repr=False)
class Run(RunHistory):
    """What `fit` returns. It serves as the path of its folder too, as in `slm_cli.load(run)`."""

    sample: str | None = None
    """What the final weights wrote, if this call trained a model from scratch."""
    before_after: Sequence[BeforeAfter] = field(default=())
    """Answers before and after, if this call fine-tuned a model."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        if self.best_val_loss is None:
            return f"<Run {self.path}>"
        return (
            f"<Run {self.path}: {self.step:,} steps, "
            f"best {loss_name(self.is_held_out)} loss {self.best_val_loss:.4f}>"
        )


def fit(
    recipe: StrPath,
    data: Paths | None = None,
    *,
    out: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    minutes: float | None = None,
    init_from: StrPath | None = None,
    base: StrPath | None = None,
    tokenizer: StrPath | None = None,
    exclude: str | Sequence[str] | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    device: str = "auto",
    quiet: bool = False,
) -> Run:
    """Train as `slm train` does, from a shipped recipe's name, a TOML file or a run folder.

    `settings` takes the place of `--set`, as in `{"train.steps": 50}`. The same call resumes a run, and
    returns at once if it has finished. An interrupt saves the run, and then raises KeyboardInterrupt.
    """
    started = time.time()
    paths = {"out": out, "init_from": init_from, "base": base, "tokenizer": tokenizer}
    options = option_assignments(
        data=None if data is None else path_list("data", data),
        exclude=path_list("exclude", exclude) if exclude else None,
        text_field=text_field,
        encoding=encoding,
        minutes=minutes,
        **{name: one_path(name, path) for name, path in paths.items() if path is not None},
    )
    loaded = open_recipe(one_path("recipe", recipe), [*_assignments(settings or {}), *options])
    is_main = read_ranks().rank == 0
    try:
        result = _train_interruptibly(
            loaded, str(device), started, open_display() if is_main and not quiet else None
        )
    except (SlmError, KeyboardInterrupt) as error:  # a notebook would bury these under slm's own frames
        raise error.with_traceback(None) from None
    if not is_main:  # under torchrun, only the main rank is sure to have the folder
        return Run(loaded.out, [], {}, {})
    return Run(**vars(read_run(loaded.out)), sample=result.sample, before_after=result.before_after)


def _assignments(settings: Mapping[str, Any]) -> Iterator[Assignment]:
    """From `{"train.steps": 50}`, or from `{"train": {"steps": 50}}`."""
    if not isinstance(settings, Mapping):
        raise UsageError(f'settings must be a dict such as {{"train.steps": 50}}, not {settings!r:.60}.')
    for name, value in settings.items():
        section, dot, key = str(name).partition(".")
        if dot:
            yield section, key, _plain(value)
        elif isinstance(value, Mapping):
            yield from ((section, str(key), _plain(each)) for key, each in value.items())
        else:
            raise UsageError(
                f'The setting {name!r} needs its section, as in "train.steps" or "model.n_layer".'
            )


def _plain(value: Any) -> Any:
    """Paths, tuples, and NumPy's numbers and arrays, as what a recipe can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _train_interruptibly(recipe: Recipe, device: str, started: float, display: Display | None) -> TrainResult:
    """Train in another thread, and wait in this one.

    Python raises KeyboardInterrupt in the main thread alone, so it can never cut an optimizer step in two,
    and no signal handler is needed. A new thread is also free of the caller's `no_grad` and `autocast`.
    """
    from slm_cli.train.run import train

    stop = threading.Event()
    callbacks = [_AbandonSetUp(stop), *([display] if display else [])]
    pool = ThreadPoolExecutor(1, "slm-fit")

    def work() -> TrainResult:
        with _default_float32():
            return train(recipe, device, callbacks, stop, started)

    _release_openmp_threads()
    future = pool.submit(work)
    try:
        _wait(future, display.refresh if display else lambda: None)
    finally:
        stop.set()
        pool.shutdown(wait=False)
        wait([future])  # for the step and its save. A second interrupt leaves that to the thread.
        if display and not future.exception():
            display.finish(describe_ending(future.result(), recipe.out, "call"))
    return future.result()


def _release_openmp_threads() -> None:
    """End the idle workers of this thread's earlier torch calls. Its next call starts them again.

    GNU OpenMP keeps a team for each calling thread. Once all teams together outnumber the cores, its workers
    sleep between operations instead of spinning, which slows a small model by a quarter.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


def _wait(future: Future[TrainResult], refresh: Callable[[], None]) -> None:
    while not wait([future], _REFRESH_SECONDS).done:
        refresh()


class _AbandonSetUp(Callback):
    """Before the first step there is nothing to save, so a stop need not wait for the data to be prepared."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop, self._has_started = stop, False

    def on_progress(self, task: str, done: int, total: int | None) -> None:
        if self._stop.is_set() and not self._has_started:
            raise KeyboardInterrupt

    def on_start(self, estimate: RunEstimate, step: int) -> None:
        self._has_started = True


@contextmanager
def _default_float32() -> Iterator[None]:
    """Unlike `no_grad`, torch's default dtype belongs to the whole process."""
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
