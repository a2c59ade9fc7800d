"""Where `slm convert` may write: what a name stands for, what must not be lost, and replacing a folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slm_cli.checkpoint.adapters.merge import AdaptedCheckpoint
from slm_cli.checkpoint.containers.raw import RawCheckpoint
from slm_cli.checkpoint.families import FAMILIES
from slm_cli.checkpoint.locate import RUN_FILES, TORCH_ENDINGS, Location
from slm_cli.checkpoint.native import is_native, optimizer_state
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import atomic

_CONTAINERS = dict.fromkeys(TORCH_ENDINGS, ".pt") | {".safetensors": ".safetensors", ".gguf": ".gguf"}
FOLDER = "no ending"
_TARGETS = {
    "slm": (".safetensors", ".pt"),
    "hf": (FOLDER,),
    "ollama": (FOLDER,),
    "peft": (FOLDER,),
    "gguf": (".gguf",),
}
SCRIPTS = {name: family for name, family in FAMILIES.items() if family.script}
_TARGETS |= dict.fromkeys(SCRIPTS, (".pt",))
_RUN_SAVES = (*RUN_FILES, "previous.safetensors", "incoming.safetensors", "incoming-best.safetensors")
_STAGED = ".slm-new-model"
_OLD_MODEL = (  # what a loader would prefer to the new files, or mix with them
    *("model.safetensors.index.json", "model.safetensors", "model-*-of-*.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin", "pytorch_model-*-of-*.bin"),
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
)


def container_for(dst: Path, to: str | None, dtype: str | None) -> str:
    ending = dst.suffix.lower()
    container = _CONTAINERS.get(ending, FOLDER)
    is_meant_as_folder = dst.is_dir() or _TARGETS.get(to or "") == (FOLDER,)
    if container == FOLDER and ending[1:].isalpha() and not is_meant_as_folder:
        raise UsageError(
            f"{dst}: the ending {dst.suffix} is none of .pt, .safetensors and .gguf. "
            "For a Hugging Face folder of that name, add --to hf."
        )
    if to and container not in _TARGETS[to]:
        raise UsageError(f"--to {to} needs a name with {' or '.join(_TARGETS[to])}, not {dst}.")
    if dtype == "q8_0" and container != ".gguf" and to != "ollama":
        raise UsageError(f"--dtype q8_0 exists only in GGUF, not in {dst}. Give a name that ends in .gguf.")
    return container


def check_free(dst: Path, as_folder: bool, force: bool) -> None:
    if dst.exists() and dst.is_dir() != as_folder:
        raise SlmError(
            f"{dst} is a {'file' if as_folder else 'folder'}, and is in the way. Give another name."
        )
    if as_folder and any((dst / name).exists() for name in RUN_FILES):
        raise SlmError(f"{dst} is a run folder, and would still open as that run. Give another name.")
    if dst.exists() and not force and (not as_folder or any(dst.iterdir())):
        raise SlmError(f"{dst} exists. Give another name, or add --force to replace it.")


def check_outside_runs(dst: Path) -> None:
    for path in (dst, Path(os.path.realpath(dst))):
        is_run = any((path.parent / name).exists() for name in (".slm-run", "metrics.jsonl"))
        if is_run and path.name.lower() in _RUN_SAVES:
            raise SlmError(
                f"{dst} is one of the saves of the run in {path.parent}, which needs it to resume. "
                "Give another name."
            )


def check_source_survives(dst: Path, location: Location, raw: RawCheckpoint, optimizer_is_safe: bool) -> None:
    """A file may be converted in place only if that loses nothing and breaks no folder."""
    if not (dst.is_file() and any(dst.samefile(file) for file in (raw.path, *raw.shards))):
        return
    if raw.shards or location.is_transformers_folder:
        raise SlmError(
            f"{dst} is part of the model in {location.folder.name}, which would break. Give another name."
        )
    if raw.format == "gguf":
        raise SlmError(f"{dst} is the file that is being converted, and would be lost. Give another name.")
    if optimizer_state(raw) and (is_native(raw) or not optimizer_is_safe):
        raise SlmError(
            f"{dst} holds optimizer state, which converting it in place would lose. Give another name."
        )


def check_adapter_survives(dst: Path, checkpoint: AdaptedCheckpoint) -> None:
    for path in (Path(checkpoint.source), Path(checkpoint.base.source)):
        if dst.exists() and path.is_file() and (dst.samefile(path) or dst.samefile(path.parent)):
            raise SlmError(f"{dst} holds the adapter or its base, which would be lost. Give another name.")


@contextmanager
def new_model_folder(dst: Path) -> Iterator[Path]:
    """An empty folder to fill, whose files then take the place of any model in `dst`."""
    staged = dst / _STAGED if dst.exists() else dst
    shutil.rmtree(dst / _STAGED, ignore_errors=True)  # left by an interrupted run
    with atomic(staged) as draft:
        draft.mkdir()
        yield draft
    if staged != dst:
        _replace_model(dst, staged)


def _replace_model(folder: Path, new: Path) -> None:
    """The old weights go first and the new ones come last, so that in between nothing loads the folder."""
    for pattern in _OLD_MODEL:  # its other files are the user's, and stay
        for file in sorted(folder.glob(pattern)):
            file.unlink()
    for file in sorted(new.iterdir(), key=lambda file: file.suffix == ".safetensors"):
        file.replace(folder / file.name)
    new.rmdir()
