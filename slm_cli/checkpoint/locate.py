"""From what the user typed to the contents of a file, told apart by content and not by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slm_cli import hub
from slm_cli.checkpoint.containers.contents import Contents, read_json
from slm_cli.checkpoint.containers.safetensors import read_safetensors
from slm_cli.checkpoint.containers.torch_files import LEGACY_MAGIC, read_torch
from slm_cli.checkpoint.problems import DamagedCheckpoint, listed
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import user_path

TORCH_ENDINGS = (".pt", ".pth", ".ckpt")
RUN_FILES = ("best.safetensors", "latest.safetensors")
_ENDINGS = (*TORCH_ENDINGS, ".safetensors", ".bin", ".gguf")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HF_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FOLDER_FILES = (
    *RUN_FILES,
    *_HF_FILES,
    *("model.pt", "best.pt", "best/model.pt", "latest/model.pt", "ckpt.pt"),  # CyberSLM, nanoGPT, llama2.c
)
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<[!?a-z]": "an HTML page, not a checkpoint. Download the raw file",
    rb"GGUF": "a GGUF file, which slm writes but does not open. Give the checkpoint that it was made from",
    rb"\x1f\x8b": "a gzip archive. Unpack it first",
    rb"\x80[\x02-\x05]": "a plain pickle, which torch.save did not write. Give a model's checkpoint",
    rb"": "not a checkpoint: neither safetensors nor a torch.save file. Check the path",
}


@dataclass(frozen=True)
class Place:
    """A checkpoint's folder or hub repository."""

    name: str  # as messages show it
    find: Callable[[str], Path | None]  # a file there, by name
    file: Path | None = None  # the weights, if the user named them or the folder has some


def locate(ckpt: str | Path) -> Place:
    if not ckpt:  # an unset shell variable, which Path would take for the working directory
        raise UsageError("The checkpoint's name is empty. Give a run folder, a file or a hub id.")
    path = user_path(ckpt)
    if path.is_dir():
        path = _weights_in(path) or path
    if path.is_dir():
        return Place(str(path), partial(_existing, path))
    if path.is_file():
        return Place(str(path), partial(_existing, path.parent), path)
    name = str(ckpt)
    if _HUB_ID.fullmatch(name) and path.suffix.lower() not in _ENDINGS and not path.parent.exists():
        try:
            hub.download(name, "config.json")
        except SlmError as error:
            raise SlmError(f"{name}: no such file or folder, so it was taken for a hub id. {error}") from None
        return Place(name, partial(hub.download, name))
    raise SlmError(
        f"{name}: no such file or folder. Give a run folder, a checkpoint file, "
        "a Hugging Face folder or a hub id such as openai-community/gpt2."
    )


def _existing(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _weights_in(folder: Path) -> Path | None:
    for name in _FOLDER_FILES:
        if found := _existing(folder, name):
            return found
    if steps := sorted(folder.glob("ckpt_step_*.pt")) or sorted(folder.glob("step_*/model.pt")):
        return steps[-1]
    files = sorted(
        file for file in folder.iterdir() if file.suffix.lower() in (*TORCH_ENDINGS, ".safetensors")
    )
    if len(files) > 1:
        raise SlmError(
            f"{folder} holds several checkpoints: {listed(file.name for file in files)}. Name one."
        )
    return files[0] if files else None


def read_place(place: Place) -> Contents:
    path = place.file or next(filter(None, map(place.find, _HF_FILES)), None)
    if path is None:
        raise SlmError(
            f"{place.name} holds no checkpoint (such as best.safetensors, model.safetensors or a .pt file). "
            "Check the name; a run has one after its first save."
        )
    return _read_shards(path, place) if path.name.endswith(".index.json") else read_file(path)


def read_file(path: Path) -> Contents:
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        raise DamagedCheckpoint(path, "the file is empty")
    if start.startswith(b"PK\x03\x04") or LEGACY_MAGIC in start[:32]:
        return read_torch(path)
    if start[8:9] == b"{" and not start[:8].decode("latin-1").isprintable():
        return read_safetensors(path)
    what = next(text for pattern, text in _IMPOSTORS.items() if re.match(pattern, start, re.IGNORECASE))
    raise SlmError(f"{path} is {what}.")


def _read_shards(index: Path, place: Place) -> Contents:
    files = read_json(index).get("weight_map")
    if not (files and isinstance(files, dict) and all(isinstance(name, str) for name in files.values())):
        raise DamagedCheckpoint(index, "it has no weight_map of tensors to files")
    whole = Contents(index, "sharded", {})
    for name in sorted(set(files.values())):
        path = place.find(name) if name.isprintable() and name == Path(name).name else None
        if path is None:
            raise SlmError(f"{index} names the shard {name}, which is not beside it. Download it too.")
        shard = read_file(path)
        if doubled := whole.tensors.keys() & shard.tensors.keys():
            raise DamagedCheckpoint(index, f"two shards hold {listed(sorted(doubled))}")
        whole.format = shard.format
        whole.tensors |= shard.tensors
        whole.checksums += shard.checksums
    return whole
