"""From what the user typed to the contents of a file, told apart by content and not by name."""

import logging
import re
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from slm_cli import hub
from slm_cli.checkpoint.containers.raw import RawCheckpoint
from slm_cli.checkpoint.containers.safetensors import read_safetensors
from slm_cli.checkpoint.containers.torch_files import LEGACY_MAGIC, read_torch
from slm_cli.checkpoint.errors import DamagedCheckpoint
from slm_cli.errors import SlmError, UsageError, listed
from slm_cli.files import read_json, user_path
from slm_cli.hub import ModelFolder

log = logging.getLogger(__name__)

TORCH_ENDINGS = (".pt", ".pth", ".ckpt")
RUN_FILES = ("best.safetensors", "latest.safetensors")
_HF_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
PEFT_CONFIG, PEFT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_SAVED_FILES = (*_HF_FILES, *PEFT_FILES)  # what `save_pretrained` writes
_FOLDER_FILES = (
    *RUN_FILES,
    *_SAVED_FILES,
    *("model.pt", "best.pt", "best/model.pt", "latest/model.pt", "ckpt.pt"),  # CyberSLM, nanoGPT, llama2.c
)
_LLAMA2C_EXPORT = (
    "a model exported for llama2.c's run.c, which slm does not open. Give the ckpt.pt or other .pt file "
    "that it was made from"
)
_IMPOSTORS = {  # what a file that is no checkpoint may be, by how it starts
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<[!?a-z]": "an HTML page, not a checkpoint. Download the raw file",
    rb"24ka": _LLAMA2C_EXPORT,
    rb"lmgg|fmgg|tjgg": "a GGML file, from before GGUF. Download the model again as GGUF",
    rb"\x1f\x8b": "a gzip archive. Unpack it first",
    rb"\x80[\x02-\x05]": "a plain pickle, which torch.save did not write. Give a model's checkpoint",
    rb"": "not a checkpoint: neither safetensors, GGUF nor a torch.save file. Check the path",
}


@dataclass(frozen=True)
class Location:
    """Where a checkpoint is."""

    folder: ModelFolder
    file: Path | None = None  # the weights or their index; None on the hub, and in a folder that has none
    base: str | None = None  # for an adapter, the model to use in place of the one that it names

    @property
    def name(self) -> str:
        """As messages show it."""
        return str(self.file) if self.file else self.folder.name

    @cached_property
    def transformers_config(self) -> dict[str, Any] | None:
        config = self.folder.read_json("config.json")
        return config if "model_type" in config else None

    @property
    def is_transformers_folder(self) -> bool:
        return bool(self.file and self.file.name in _HF_FILES and self.folder.find("config.json"))

    def read(self) -> RawCheckpoint:
        """Map the weights, having fetched them if they are on the hub."""
        path = self.file or next(filter(None, map(self.folder.find, _SAVED_FILES)), None)
        if path is None:
            raise SlmError(
                f"{self.name} holds no checkpoint (such as best.safetensors, model.safetensors or a .pt "
                "file). Check the name; a run has one after its first save."
            )
        return _read_shards(path, self.folder) if path.name.endswith(".index.json") else read_file(path)


def locate(ckpt: str | Path, base: str | None = None) -> Location:
    if not ckpt:  # an unset shell variable, which Path would take for the working directory
        raise UsageError("The checkpoint's name is empty. Give a run folder, a file or a hub id.")
    path = user_path(ckpt)
    if path.is_dir():
        path = _weights_in(path) or _gguf_in(path) or path
    if path.is_dir():
        return Location(ModelFolder.local(path), base=base)
    if path.is_file():
        return Location(ModelFolder.local(path.parent), path, base)
    if repository := hub.open_repository(str(ckpt), "config.json"):
        return Location(repository, base=base)
    raise SlmError(
        f"{ckpt}: no such file or folder. Give a run folder, a checkpoint file, "
        "a Hugging Face folder or a hub id such as openai-community/gpt2."
    )


def holds_weights(name: str | Path) -> bool:
    """Whether a name given for a tokenizer is that of a local checkpoint."""
    path = user_path(name)
    if str(name).lower() in ("", "gpt2", "bytes"):
        return False
    if path.is_dir():
        return _weights_in(path) is not None
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(32)
    return _is_torch(start) or _is_safetensors(start) or _is_gguf(start)


def _is_torch(start: bytes) -> bool:
    return start.startswith(b"PK\x03\x04") or LEGACY_MAGIC in start[:32]


def _is_safetensors(start: bytes) -> bool:
    """A 64-bit length, then JSON. Text has no zero bytes, and no header is 2**56 bytes long."""
    return start[7:9] == b"\0{"


def _is_gguf(start: bytes) -> bool:
    return start.startswith(b"GGUF")


def _first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _weights_in(folder: Path) -> Path | None:
    if found := _first_file(folder, _FOLDER_FILES) or _newest_trainer_save(folder):
        return found
    # CyberSLM pads its step numbers, so they sort as text.
    if steps := sorted(folder.glob("ckpt_step_*.pt")) or sorted(folder.glob("step_*/model.pt")):
        return steps[-1]
    files = sorted(
        file for file in folder.iterdir() if file.suffix.lower() in (*TORCH_ENDINGS, ".safetensors")
    )
    return _only_file(folder, files) or _first_file(folder, ("model.bin",))  # read_file says what that is


def _only_file(folder: Path, files: list[Path]) -> Path | None:
    if len(files) > 1:
        raise SlmError(
            f"{folder} holds several checkpoints: {listed(file.name for file in files)}. Name one."
        )
    return files[0] if files else None


def _gguf_in(folder: Path) -> Path | None:
    """Of a split model, the first part."""
    files = (file for file in folder.iterdir() if file.suffix.lower() == ".gguf")
    is_later_part = re.compile(r"-(?!00001)\d{5}-of-\d{5}$").search
    return _only_file(folder, sorted(file for file in files if not is_later_part(file.stem)))


def _newest_trainer_save(folder: Path) -> Path | None:
    """transformers' Trainer saves to checkpoint-STEP. One that was interrupted may have no weights yet."""
    saves = {}
    for save in folder.glob("checkpoint-*"):
        if (step := re.fullmatch(r"checkpoint-(\d+)", save.name)) and (
            weights := _first_file(save, _SAVED_FILES)
        ):
            saves[int(step[1])] = weights
    if not saves:
        return None
    newest = saves[max(saves)]
    log.info("Using %s, the newest checkpoint in %s.", newest.parent.name, folder)
    return newest


def read_file(path: Path) -> RawCheckpoint:
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        raise DamagedCheckpoint(path, "the file is empty")
    if _is_torch(start):
        return read_torch(path)
    if _is_safetensors(start):
        return read_safetensors(path)
    if _is_gguf(start):
        from slm_cli.checkpoint.containers.gguf import read_gguf

        return read_gguf(path)
    if _is_llama2c_version_0(start, path.stat().st_size):
        raise SlmError(f"{path} is {_LLAMA2C_EXPORT}.")
    what = next(text for pattern, text in _IMPOSTORS.items() if re.match(pattern, start, re.IGNORECASE))
    raise SlmError(f"{path} is {what}.")


def _is_llama2c_version_0(start: bytes, file_size: int) -> bool:
    """It has no magic number: only seven int32 sizes, then float32 weights."""
    if len(start) < 28:
        return False
    width, ffn_width, layers, heads, kv_heads, vocab_size, context = struct.unpack_from("<7i", start)
    sizes = (width, ffn_width, layers, heads, kv_heads, abs(vocab_size), context)  # negative if untied
    if not all(0 < size < 1 << 20 for size in sizes):
        return False
    return width % heads == 0 and heads % kv_heads == 0 and file_size % 4 == 0


def _read_shards(index: Path, folder: ModelFolder) -> RawCheckpoint:
    files = read_json(index).get("weight_map")
    if not (files and isinstance(files, dict) and all(isinstance(name, str) for name in files.values())):
        raise DamagedCheckpoint(index, "it has no weight_map of tensors to files")
    whole = RawCheckpoint(index, "sharded", {})
    for name in sorted(set(files.values())):
        path = folder.find(name) if name.isprintable() and name == Path(name).name else None
        if path is None:
            raise SlmError(f"{index} names the shard {name}, which is not beside it. Download it too.")
        shard = read_file(path)
        if doubled := whole.tensors.keys() & shard.tensors.keys():
            raise DamagedCheckpoint(index, f"two shards hold {listed(sorted(doubled))}")
        whole.format = shard.format
        whole.tensors |= shard.tensors
        whole.shards.append(path)
        whole.checksums += shard.checksums
    return whole
