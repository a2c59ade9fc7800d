"""`slm convert`: choose what to write, write it aside, read it back, and only then move it into place."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.adapters.merge import AdaptedCheckpoint
from slm_cli.checkpoint.config import choose_family, write_config
from slm_cli.checkpoint.containers.arrays import FLOATS, cast, dtype_named, same_values
from slm_cli.checkpoint.containers.raw import RawCheckpoint
from slm_cli.checkpoint.destination import (
    FOLDER,
    SCRIPTS,
    check_adapter_survives,
    check_free,
    check_outside_runs,
    check_source_survives,
    container_for,
    new_model_folder,
)
from slm_cli.checkpoint.errors import NoTokenizer, ReadBackFailed, UnknownModel
from slm_cli.checkpoint.export.state_dict import copy_state_dict
from slm_cli.checkpoint.families import NATIVE, Family
from slm_cli.checkpoint.families.base import ScriptExport
from slm_cli.checkpoint.locate import Location, locate
from slm_cli.checkpoint.native import (
    describe,
    is_native,
    optimizer_state,
    tokenizer_tensor,
    verify,
    write_native,
)
from slm_cli.checkpoint.open import identify, is_peft, open_checkpoint, refuse_before_download
from slm_cli.checkpoint.tokenizer import tokenizer_entry
from slm_cli.checkpoint.weights import Checkpoint, export_tensors
from slm_cli.errors import SlmError
from slm_cli.files import atomic, clear_abandoned_drafts, user_path
from slm_cli.text.subword import SentencePiece
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_OLLAMA_MODEL = "model.gguf"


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
    base: str | None = None,
) -> str:
    """Write `ckpt` to `dst`, and say what kind of file that is."""
    container = container_for(dst, to, dtype)
    for folder in (dst.parent, dst):
        clear_abandoned_drafts(folder)
    check_outside_runs(dst)
    check_free(dst, container == FOLDER, force)
    floats = dtype_named(dtype) if dtype in FLOATS else None
    needs_model = bool(to) or container in (FOLDER, ".gguf")  # otherwise any state dict can be copied

    location = locate(ckpt, base)
    if needs_model or tokenizer or settings:
        refuse_before_download(location, settings)
    raw = location.read()
    verify(raw)
    is_pt_to_pt = container == ".pt" and raw.format.startswith("torch") and user_path(ckpt).is_file()
    checkpoint: Checkpoint | None
    if needs_model or is_native(raw) or raw.format == "gguf" or is_peft(raw) or base is not None:
        checkpoint = identify(location, raw, settings, tokenizer)
    elif is_pt_to_pt:
        checkpoint = None  # it stays a file of its own program
    elif tokenizer or settings:
        checkpoint = identify(location, raw, settings, tokenizer)
    else:
        checkpoint = _if_described(location, raw, lenient=weights_only)
    keeps_optimizer = is_pt_to_pt and checkpoint is None
    replaced = dst / _OLLAMA_MODEL if to == "ollama" else dst
    check_source_survives(replaced, location, raw, optimizer_is_safe=keeps_optimizer or weights_only)

    if checkpoint is None:
        if tokenizer or settings:
            log.warning("%s stays as it was, without --tokenizer and --set. --to slm would store them.", dst)
        with atomic(dst) as draft:
            copy_state_dict(raw, draft, container == ".pt", floats, weights_only)
        return "state dict"
    if isinstance(checkpoint, AdaptedCheckpoint):
        check_adapter_survives(dst, checkpoint)
        checkpoint = replace(checkpoint, merged_dtype=floats)  # so that it is rounded only once
    _ = checkpoint.weights  # strict, before anything is written
    if not weights_only and optimizer_state(raw):
        log.info("The optimizer state of %s is not part of an export.", checkpoint.source)
    if to == "peft":
        _write_for_peft(dst, checkpoint, floats)
        return "PEFT adapter"
    if to == "ollama":
        _write_for_ollama(dst, checkpoint, dtype)
        return "GGUF and Modelfile"
    if container == FOLDER:
        _write_folder(dst, checkpoint, floats)
        return "Hugging Face folder"
    if container == ".gguf":
        from slm_cli.checkpoint.export.gguf import export_gguf

        with atomic(dst) as draft:
            export_gguf(draft, checkpoint, dtype)
        return "GGUF"
    if to in SCRIPTS:
        _write_for_script(dst, checkpoint, SCRIPTS[to], floats, force)
        return f"{to} checkpoint"
    _write_native(dst, checkpoint, container, floats)
    return "slm checkpoint"


def _if_described(location: Location, raw: RawCheckpoint, lenient: bool) -> Checkpoint | None:
    """The model, if the file has a config worth keeping. Otherwise it stays the state dict that it is."""
    with suppress(SlmError if lenient else UnknownModel):
        checkpoint = identify(location, raw)
        if checkpoint.their_config and checkpoint.weights:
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
    tensors = export_tensors(checkpoint.weights, NATIVE.layout, config, dtype) | tokenizer_tensor(tokenizer)
    with atomic(dst) as draft:
        if container == ".pt":
            from slm_cli.checkpoint.containers.torch_writer import write_torch

            state = {name: tensor.make() for name, tensor in tensors.items()}
            write_torch(draft, {"slm": description, "model_state_dict": state})
        else:
            write_native(draft, description, tensors)
        _read_back(draft, checkpoint, config)


def _write_for_script(
    dst: Path, checkpoint: Checkpoint, family: Family, dtype: np.dtype | None, force: bool
) -> None:
    from slm_cli.checkpoint.containers.torch_writer import write_torch

    script, layout, tokenizer = family.script, family.layout, _tokenizer_if_any(checkpoint)
    assert script
    _, config = choose_family(
        checkpoint.source, checkpoint.config, [family], f"the original {family.name} code"
    )
    if script.fit_config:
        config = script.fit_config(checkpoint.source, config, tokenizer)
    tensors = export_tensors(checkpoint.weights, layout, config, dtype)
    state = {name: tensor.make() for name, tensor in tensors.items()}
    state.setdefault(layout.head, state[layout.embedding])  # a state dict lists a tied matrix twice
    entries = script.entries(
        ScriptExport(config, write_config(family, config), state, checkpoint.step or 0, checkpoint.info)
    )
    if tokenizer and script.ignores_other_entries:
        entries |= tokenizer_entry(tokenizer)
    with atomic(dst) as draft:
        write_torch(draft, entries)
        _read_back(draft, checkpoint, config)
        if script.needs_sentencepiece_file and isinstance(tokenizer, SentencePiece):
            beside = dst.with_suffix(".tokenizer.model")
            is_there_already = beside.is_file() and beside.read_bytes() == tokenizer.data
            check_free(beside, as_folder=False, force=force or is_there_already)
            with atomic(beside) as file:
                file.write_bytes(tokenizer.data)
            log.info("Its tokenizer is in %s.", beside)


def _write_folder(dst: Path, checkpoint: Checkpoint, dtype: np.dtype | None) -> None:
    from slm_cli.checkpoint.export.hf import write_hf

    with new_model_folder(dst) as draft:
        _read_back(draft, checkpoint, write_hf(draft, checkpoint, dtype))


def _write_for_peft(dst: Path, checkpoint: Checkpoint, dtype: np.dtype | None) -> None:
    from slm_cli.checkpoint.adapters.peft import write_peft

    if (dst / "config.json").exists():
        raise SlmError(f"{dst} holds a whole model, and would still open as that. Give another name.")
    with new_model_folder(dst) as draft:
        write_peft(draft, checkpoint, dtype)


def _write_for_ollama(dst: Path, checkpoint: Checkpoint, dtype: str | None) -> None:
    from slm_cli.checkpoint.export.ollama import write_ollama

    if not dst.exists():
        with atomic(dst) as folder:
            folder.mkdir()
            write_ollama(folder / _OLLAMA_MODEL, folder / "Modelfile", checkpoint, dtype)
        return
    with atomic(dst / "Modelfile") as modelfile, atomic(dst / _OLLAMA_MODEL) as model:  # its other files stay
        write_ollama(model, modelfile, checkpoint, dtype)


def _read_back(path: Path, source: Checkpoint, config: ModelConfig) -> None:
    """Open the new file as any user would."""
    written = open_checkpoint(path)
    unused = ["dropout", "residual_init"]  # settings that leave the function as it is, and need not be kept
    if config.positions != "rope":
        unused.append("rope_theta")
    if replace(written.config, **{name: getattr(config, name) for name in unused}) != config:
        raise ReadBackFailed(path, "the config")
    for name, array in source.weights.items():
        if not same_values(written.weights[name], cast(name, array, written.weights.dtype(name))):
            raise ReadBackFailed(path, name)
        source.weights.release(name)
        written.weights.release(name)
