"""Sets runs side by side: the settings in which they differ, and which of their losses can be compared."""

import glob
import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slm_cli.errors import SlmError, listed
from slm_cli.files import user_path
from slm_cli.train.folder import RunFolder
from slm_cli.train.history import RunHistory, read_run

log = logging.getLogger(__name__)

_SAMPLING_ERROR = 0.1  # two held-out samples of Python's library gave losses 7% apart for like models


@dataclass(frozen=True)
class Group:
    """Runs whose validation text is drawn from the same data, with the same kind of loss."""

    runs: list[RunHistory]

    @property
    def is_per_byte(self) -> bool:
        """A loss per token depends on the vocabulary, so runs with several compare by bits per byte."""
        return len({run.info["identity"]["tokenizer"] for run in self.runs}) > 1

    @property
    def has_one_sample(self) -> bool:
        """Whether every run scored the very same tokens."""
        return len(set(map(_sample, self.runs))) == 1

    @property
    def best(self) -> RunHistory | None:
        """None if there is no rival, or if the lead over one that scored other tokens may be chance."""
        losses = {run: (run.best_val_loss or 0) * self.scale(run) for run in self.runs}
        best, *rivals = sorted(self.runs, key=lambda run: losses[run])
        is_clear = all(
            _sample(rival) == _sample(best) or losses[best] < (1 - _SAMPLING_ERROR) * losses[rival]
            for rival in rivals
        )
        return best if rivals and is_clear else None

    def scale(self, run: RunHistory) -> float:
        """What turns one of the run's losses into the group's measure."""
        return 1 / (math.log(2) * run.bytes_per_token) if self.is_per_byte and run.bytes_per_token else 1.0


def find_runs(names: Iterable[str]) -> list[RunHistory]:
    """In the order given. A folder of runs stands for them all. Whatever else a glob caught is named."""
    folders: dict[Path, Path] = {}
    others = []
    for path in (path for name in names for path in _matches(name)):
        if RunFolder(path).holds_run():
            found = [path]
        else:
            inside = sorted(path.iterdir()) if path.is_dir() else []
            found = [folder for folder in inside if RunFolder(folder).holds_run()]
        others += [] if found else [str(path)]
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    if not folders:
        raise SlmError(f"No run folder is among {listed(others)}. Give the folders that slm train wrote.")
    if others:
        log.warning("Left out, as not a run folder: %s.", listed(others))
    return list(map(read_run, folders.values()))


def differing_settings(runs: Sequence[RunHistory]) -> list[str]:
    """Their full names. What an older run did not record is no difference."""
    names = dict.fromkeys(name for run in runs for name in run.settings)

    def values(name: str) -> set[str]:
        return {json.dumps(run.settings.get(name), default=str) for run in runs if run.knows(name)}

    return [name for name in names if len(values(name)) > 1]


def comparable_groups(runs: Sequence[RunHistory]) -> list[Group]:
    """Of the runs that have a validation loss."""
    scored = [run for run in runs if run.info and run.best_val_loss is not None]
    groups: list[Group] = []
    for run in sorted(scored, key=lambda run: "validation" not in run.info):  # older runs can only join
        if group := next((group for group in groups if _may_join(run, group)), None):
            group.runs.append(run)
        else:
            groups.append(Group([run]))
    return groups


def cautions(groups: Sequence[Group]) -> list[str]:
    """What a reader of the table must know before drawing a conclusion."""
    notes = []
    if len(groups) > 1:
        notes.append(
            "Only runs with the same letter under `data` were validated on the same data, and can be "
            "compared. For the others, score each on one file: slm eval --ckpt RUN --data FILE"
        )
    if any(group.is_per_byte for group in groups):
        notes.append("The vocabularies differ, so compare bits per byte, and not the loss.")
    if not all(group.has_one_sample for group in groups):
        notes.append(
            "The runs were scored on different samples of their data, so a gap of under 10% may be "
            "chance. To be sure, score each on one unseen file: slm eval --ckpt RUN --data FILE"
        )
    if seen := [str(run.path) for group in groups for run in group.runs if not run.is_held_out]:
        notes.append(f"Nothing was held out in {listed(seen)}, so that loss is one on training data.")
    return notes


def _matches(name: str) -> list[Path]:
    """Windows' shells leave a glob to the program."""
    path = user_path(name)
    matches = [path] if name and path.exists() else sorted(map(Path, glob.glob(str(path) if name else "")))  # noqa: PTH207
    if not matches:
        raise SlmError(f"{name}: no such folder. Give the folders that slm train wrote, such as runs/tiny.")
    return matches


def _may_join(run: RunHistory, group: Group) -> bool:
    """An older run does not record its bytes per token, so it has no place among several vocabularies."""
    has_measure = "validation" in run.info or not group.is_per_byte
    return has_measure and any(_is_comparable(run, each) for each in group.runs)


def _is_comparable(first: RunHistory, second: RunHistory) -> bool:
    if _objective(first) != _objective(second):
        return False
    if _tokens_digest(first) == _tokens_digest(second):
        return True
    data = [run.info.get("validation", {}).get("data") for run in (first, second)]
    return data[0] is not None and data[0] == data[1] and first.is_held_out == second.is_held_out


def _objective(run: RunHistory) -> Any:
    """DPO's loss is measured against the starting model, and scales with beta."""
    is_dpo = run.settings["train.task"] == "dpo"
    return is_dpo and (run.settings["train.init_from"], run.settings["train.beta"])


def _sample(run: RunHistory) -> tuple[str, int]:
    """Which tokens its validation scores."""
    return _tokens_digest(run), run.settings["train.eval_tokens"]


def _tokens_digest(run: RunHistory) -> str:
    """Of the data, its split, the vocabulary and the context."""
    return run.info["identity"]["data"]
