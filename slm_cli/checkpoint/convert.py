"""`slm convert`: choose what to write, write it aside, read it back, and only then move it in place."""

import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.containers.contents import Contents
from slm_cli.checkpoint.copying import copy_state_dict
from slm_cli.checkpoint.export.originals import ORIGINALS, original_entries
from slm_cli.checkpoint.history import optimizer_state
from slm_cli.checkpoint.layouts import NATIVE
from slm_cli.checkpoint.locate import HF_FILES, RUN_FILES, TORCH_ENDINGS, Place, locate, read_place
from slm_cli.checkpoint.native import describe, is_native, tokenizer_tensor, write_native
from slm_cli.checkpoint.open import Checkpoint, identify, open_checkpoint, refuse_before_download, verify
from slm_cli.checkpoint.problems import ReadBackFailed, UnknownModel
from slm_cli.checkpoint.values import FLOATS, cast, dtype_named, same_values
from slm_cli.checkpoint.vocabulary import NoTokenizer
from slm_cli.checkpoint.weights import exported
from slm_cli.errors import SlmError, UsageError
from slm_cli.files import atomic, clear_abandoned_drafts, user_path
from slm_cli.text.subword import SentencePiece
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CONTAINERS = dict.fromkeys(TORCH_ENDINGS, ".pt") | {".safetensors": ".safetensors", ".gguf": ".gguf"}
_FOLDER = "no ending"
_TARGETS = {"slm": (".safetensors", ".pt"), "hf": (_FOLDER,), "gguf": (".gguf",)}
_TARGETS |= dict.fromkeys(ORIGINALS, (".pt",))
_RUN_SAVES = (*RUN_FILES, "previous.safetensors", "incoming.safetensors")
_STAGED = ".slm-new-model"
_OLD_MODEL = (  # what a loader would prefer to the new files, or mix with them
    *("model.safetensors.index.json", "model.safetensors", "model-*-of-*.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin", "pytorch_model-*-of-*.bin"),
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
)


def convert(
    ckpt: str,
    dst: Path,
    *,
    to: str | None = None,
    dtype: str | None = None,
    tokenizer: str | None = None,
    settings: Mapping[str, object] | None = None,
    weights_only: bool = False,
    force: bool = False,
) -> str:
    """Write `ckpt` to `dst`, and say what kind of file that is."""
    container = _container(dst, to, dtype)
    for folder in (dst.parent, dst):
        clear_abandoned_drafts(folder)
    _check_outside_runs(dst)
    _check_free(dst, container == _FOLDER, force)
    place = locate(ckpt)
    if to or tokenizer or settings or container in (_FOLDER, ".gguf"):  # else any state dict can be copied
        refuse_before_download(place)
    contents = read_place(place)
    verify(contents)
    floats = dtype_named(dtype) if dtype in FLOATS else None
    pt_to_pt = container == ".pt" and contents.format.startswith("torch") and user_path(ckpt).is_file()
    is_export = to or is_native(contents) or container in (_FOLDER, ".gguf")
    if is_export or ((tokenizer or settings) and not pt_to_pt):
        checkpoint: Checkpoint | None = identify(place, contents, settings)
    else:
        checkpoint = None if pt_to_pt else _if_described(place, contents, lenient=weights_only)
    _check_source_survives(dst, place, contents, keeps_all=weights_only or (pt_to_pt and checkpoint is None))
    if checkpoint is None:
        if tokenizer or settings:
            log.warning("%s stays as it was, without --tokenizer and --set. --to slm would store them.", dst)
        with atomic(dst) as draft:
            copy_state_dict(contents, draft, container == ".pt", floats, weights_only)
        return "state dict"
    checkpoint = replace(checkpoint, tokenizer_name=tokenizer)
    _ = checkpoint.weights  # strict, before anything is written
    if not weights_only and optimizer_state(contents):
        log.info("The optimizer state of %s is not part of an export.", checkpoint.source)
    if container == _FOLDER:
        _write_folder(dst, checkpoint, floats)
        return "Hugging Face folder"
    if container == ".gguf":
        from slm_cli.checkpoint.export.gguf import write_gguf

        with atomic(dst) as draft:
            write_gguf(draft, checkpoint, dtype)
        return "GGUF"
    if to in ORIGINALS:
        _write_original(dst, checkpoint, to, floats, force)
        return f"{to} checkpoint"
    _write_native(dst, checkpoint, container, floats)
    return "slm checkpoint"


def _container(dst: Path, to: str | None, dtype: str | None) -> str:
    ending = dst.suffix.lower()
    container = _CONTAINERS.get(ending, _FOLDER)
    if container == _FOLDER and ending[1:].isalpha() and to != "hf" and not dst.is_dir():
        raise UsageError(
            f"{dst}: the ending {dst.suffix} is none of .pt, .safetensors and .gguf. "
            "For a Hugging Face folder of that name, add --to hf."
        )
    if to and container not in _TARGETS[to]:
        raise UsageError(f"--to {to} needs a name with {' or '.join(_TARGETS[to])}, not {dst}.")
    if dtype == "q8_0" and container != ".gguf":
        raise UsageError(f"--dtype q8_0 exists only in GGUF, not in {dst}. Give a name that ends in .gguf.")
    return container


def _check_free(dst: Path, as_folder: bool, force: bool) -> None:
    if dst.exists() and dst.is_dir() != as_folder:
        raise SlmError(
            f"{dst} is a {'file' if as_folder else 'folder'}, and is in the way. Give another name."
        )
    if as_folder and any((dst / name).exists() for name in RUN_FILES):
        raise SlmError(f"{dst} is a run folder, and would still open as that run. Give another name.")
    if dst.exists() and not force and (not as_folder or any(dst.iterdir())):
        raise SlmError(f"{dst} exists. Give another name, or add --force to replace it.")


def _check_outside_runs(dst: Path) -> None:
    for path in (dst, Path(os.path.realpath(dst))):
        is_run = any((path.parent / name).exists() for name in (".slm-run", "metrics.jsonl"))
        if is_run and path.name.lower() in _RUN_SAVES:
            raise SlmError(
                f"{dst} is one of the saves of the run in {path.parent}, which needs it to resume. "
                "Give another name."
            )


def _check_source_survives(dst: Path, place: Place, contents: Contents, keeps_all: bool) -> None:
    """A file may be converted in place only if that loses nothing and breaks no folder."""
    if not (dst.is_file() and any(dst.samefile(file) for file in (contents.path, *contents.shards))):
        return
    if contents.shards or (contents.path.name in HF_FILES and place.find("config.json")):
        raise SlmError(
            f"{dst} is part of the model in {place.folder.name}, which would break. Give another name."
        )
    if optimizer_state(contents) and (is_native(contents) or not keeps_all):
        raise SlmError(
            f"{dst} holds optimizer state, which converting it in place would lose. Give another name."
        )


def _if_described(place: Place, contents: Contents, lenient: bool) -> Checkpoint | None:
    """The model, if the file has a config worth keeping. Otherwise it stays the state dict that it is."""
    with suppress(SlmError if lenient else UnknownModel):
        checkpoint = identify(place, contents, None)
        if checkpoint.vocabulary.record and checkpoint.weights:
            return checkpoint
    return None


def _tokenizer_if_any(checkpoint: Checkpoint) -> Tokenizer | None:
    try:
        return checkpoint.tokenizer
    except NoTokenizer:
        log.warning("%s names no tokenizer, so the copy has none. --tokenizer adds one.", checkpoint.source)
        return None


def _write_native(dst: Path, checkpoint: Checkpoint, container: str, dtype: np.dtype | None) -> None:
    tokenizer, config = _tokenizer_if_any(checkpoint), checkpoint.config
    description = describe(config, tokenizer, checkpoint.step, checkpoint.info)
    tensors = exported(checkpoint.weights, NATIVE, config, dtype) | tokenizer_tensor(tokenizer)
    with atomic(dst) as draft:
        if container == ".pt":
            from slm_cli.checkpoint.containers.torch_writer import write_torch

            state = {name: plan.make() for name, plan in tensors.items()}
            write_torch(draft, {"slm": description, "model_state_dict": state})
        else:
            write_native(draft, description, tensors)
        _read_back(draft, checkpoint, config)


def _write_original(dst: Path, checkpoint: Checkpoint, to: str, dtype: np.dtype | None, force: bool) -> None:
    from slm_cli.checkpoint.containers.torch_writer import write_torch

    tokenizer = _tokenizer_if_any(checkpoint)
    entries, config = original_entries(checkpoint, ORIGINALS[to], tokenizer, dtype)
    beside = dst.with_suffix(".tokenizer.model")  # CyberSLM's scripts need the vocabulary as a file
    with atomic(dst) as draft:
        write_torch(draft, entries)
        _read_back(draft, checkpoint, config)
        if to == "cyberslm" and isinstance(tokenizer, SentencePiece):
            _check_free(beside, False, force or (beside.is_file() and beside.read_bytes() == tokenizer.data))
            with atomic(beside) as file:
                file.write_bytes(tokenizer.data)
            log.info("Its tokenizer is in %s.", beside)


def _write_folder(dst: Path, checkpoint: Checkpoint, dtype: np.dtype | None) -> None:
    from slm_cli.checkpoint.export.hf import write_hf

    staged = dst / _STAGED if dst.exists() else dst
    shutil.rmtree(dst / _STAGED, ignore_errors=True)  # left by an interrupted run
    with atomic(staged) as draft:
        draft.mkdir()
        _read_back(draft, checkpoint, write_hf(draft, checkpoint, dtype))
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


def _read_back(path: Path, source: Checkpoint, config: ModelConfig) -> None:
    """Open the new file as any user would."""
    written = open_checkpoint(path)
    unused = ("dropout", "residual_init", *["rope_theta"] * (config.positions != "rope"))
    if replace(written.config, **{name: getattr(config, name) for name in unused}) != config:
        raise ReadBackFailed(path, "the config")
    for name, array in source.weights.items():
        if not same_values(written.weights[name], cast(name, array, written.weights.dtype(name))):
            raise ReadBackFailed(path, name)
        source.weights.release(name)
        written.weights.release(name)
