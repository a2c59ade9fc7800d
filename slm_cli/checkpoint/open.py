"""Any checkpoint as a config, weights and a tokenizer."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from slm_cli.arch.config import ModelConfig, parse_settings
from slm_cli.checkpoint.adapters.merge import AdaptedCheckpoint
from slm_cli.checkpoint.adapters.runs import stored_base, with_base
from slm_cli.checkpoint.config import read_transformers_config
from slm_cli.checkpoint.containers.arrays import as_stored, same_values
from slm_cli.checkpoint.containers.raw import LOSS_KEYS, STEP_KEYS, RawCheckpoint, numbers_in
from slm_cli.checkpoint.families.base import Settings
from slm_cli.checkpoint.generation_config import read_sampling
from slm_cli.checkpoint.locate import PEFT_FILES, Location, holds_weights, locate
from slm_cli.checkpoint.native import ADAPTER, is_native, read_native, verify
from slm_cli.checkpoint.recognise import infer_config, match_family, stored_config, without_tied_head
from slm_cli.checkpoint.tokenizer import choose_tokenizer, read_tokenizer_entry
from slm_cli.checkpoint.weights import Checkpoint, check_size
from slm_cli.errors import SlmError, UsageError
from slm_cli.text.tokenizer import Tokenizer
from slm_cli.text.vocabularies import folder_tokenizer, load_tokenizer


def open_checkpoint(
    ckpt: str | Path,
    *,
    tokenizer: str | None = None,
    settings: Settings | None = None,
    base: str | None = None,
) -> Checkpoint:
    """Open a file, folder or hub id for use: its checksums hold, and its tensors are exactly its model's."""
    location = locate(ckpt, base)
    refuse_before_download(location, settings)
    raw = location.read()
    verify(raw)
    checkpoint = identify(location, raw, settings, tokenizer)
    _ = checkpoint.weights
    return checkpoint


def open_tokenizer(name: str | Path) -> Tokenizer:
    """What `--tokenizer` takes: all that `load_tokenizer` does, and any run folder or checkpoint."""
    if not holds_weights(name):
        return load_tokenizer(name)
    location = locate(name)
    # A Hugging Face folder's tokenizer is of use even if slm cannot run its model.
    if location.is_transformers_folder and (tokenizer := folder_tokenizer(location.folder)):
        return tokenizer
    raw = location.read()
    if raw.format == "gguf":  # and so is a GGUF file's
        from slm_cli.checkpoint.gguf_tokenizer import read_gguf_tokenizer

        return read_gguf_tokenizer(location.name, raw.entries)
    return identify(location, raw).tokenizer


def config_without_weights(location: Location, settings: Settings | None) -> ModelConfig | None:
    """From config.json alone, where the weights are on the hub or missing."""
    if location.file or not location.transformers_config:
        return None
    stored = read_transformers_config(f"The config.json of {location.name}", location.transformers_config)
    return infer_config(location.name, stored.family, {}, stored.settings, parse_settings(settings or {}))


def refuse_before_download(location: Location, settings: Settings | None) -> None:
    """A hub model that slm cannot run is refused before gigabytes of it are fetched."""
    if location.folder.path is None and (config := config_without_weights(location, settings)):
        check_size(location.name, config)


def identify(
    location: Location, raw: RawCheckpoint, settings: Settings | None = None, tokenizer: str | None = None
) -> Checkpoint:
    """Say what model `raw` is meant to be, without yet holding its tensors to that."""
    given = parse_settings(settings or {})
    if is_peft(raw):
        return _identify_peft(location, raw, settings, tokenizer)
    if is_native(raw):
        checkpoint = read_native(raw)
        if ADAPTER in checkpoint.info:
            base = _open_base(location.name, location.base) if location.base else stored_base(checkpoint)
            checkpoint = with_base(checkpoint, base)
        checkpoint = replace(checkpoint, config=replace(checkpoint.config, **given))
    elif raw.format == "gguf":
        checkpoint = _identify_gguf(location, raw, given)
    else:
        checkpoint = _identify_foreign(location, raw, given)
    if location.base is not None and not isinstance(checkpoint, AdaptedCheckpoint):
        raise UsageError(f"{location.name} is a whole model, not an adapter. Leave out --base.")
    training_config = raw.entries.get("config")
    dataset = training_config.get("dataset") if isinstance(training_config, dict) else None

    def find_tokenizer() -> Tokenizer:
        named = open_tokenizer(tokenizer) if tokenizer else None
        return choose_tokenizer(checkpoint, location, dataset, named)

    return replace(checkpoint, find_tokenizer=find_tokenizer)


def is_peft(raw: RawCheckpoint) -> bool:
    return raw.path.name in PEFT_FILES


def _identify_peft(
    location: Location, raw: RawCheckpoint, settings: Settings | None, tokenizer: str | None
) -> Checkpoint:
    from slm_cli.checkpoint.adapters.peft import base_name, read_peft_config, with_peft_adapter

    config = read_peft_config(location)
    name = base_name(location, config) if location.base is None else location.base
    return with_peft_adapter(
        location, raw.tensors, config, _open_base(location.name, name, settings, tokenizer)
    )


def _open_base(
    adapter: str, name: str, settings: Settings | None = None, tokenizer: str | None = None
) -> Checkpoint:
    try:
        location = locate(name)
        refuse_before_download(location, settings)
        raw = location.read()
        if is_peft(raw):  # which could name the first one as its own base
            raise SlmError(f"{name} is an adapter too. Merge it with slm convert.")
        verify(raw)
        return identify(location, raw, settings, tokenizer)
    except SlmError as error:
        raise SlmError(f"Cannot open the base of {adapter}, which --base can name. {error}") from None


def _identify_gguf(location: Location, raw: RawCheckpoint, given: Settings) -> Checkpoint:
    from slm_cli.checkpoint.gguf_config import ROPE_FREQS, read_gguf_config, read_gguf_sampling

    if (kind := raw.entries.get("general.type", "model")) != "model":
        raise SlmError(f"{location.name} is a GGUF file of the type {kind!r}. Give a whole model's file.")
    family, config = read_gguf_config(location.name, raw.entries, raw.tensors)
    tensors = {name: array for name, array in raw.tensors.items() if name != ROPE_FREQS}
    embedding, head = family.layout.embedding, family.layout.head
    # Some architectures need a head in the file, so a tied one is written a second time.
    is_copy = not config.tied and same_values(as_stored(tensors[embedding]), as_stored(tensors[head]))
    if is_copy and given.get("tied", True):
        del tensors[head]
    config = replace(config, **{"tied": head not in tensors, **given})
    info = read_gguf_sampling(raw.entries)
    return Checkpoint(location.name, family, config, tensors, None, info, their_config=raw.entries)


def _identify_foreign(location: Location, raw: RawCheckpoint, given: Settings) -> Checkpoint:
    family, tensors, prefix = match_family(raw, location)
    schema = family.read_schema(raw) if family.read_schema else None
    stored = stored_config(family, raw, location)
    family = stored.family  # a config.json tells apart the families that share their tensor names
    stated = {**stored.settings, **(schema.settings if schema else {})}
    config = infer_config(location.name, family, tensors, stated, given)
    if config.tied:
        tensors = without_tied_head(location.name, family.layout, tensors, raw)
    step, losses = training_progress(raw, location)
    generation_config = (
        location.folder.read_json("generation_config.json") if stored.is_from_transformers else {}
    )
    return Checkpoint(
        location.name,
        family,
        config,
        tensors,
        step,
        losses | read_sampling(generation_config),
        embedded_tokenizer=schema.tokenizer if schema else read_tokenizer_entry(raw),
        their_config=stored.theirs,
        prefix=prefix,
    )


def training_progress(raw: RawCheckpoint, location: Location) -> tuple[int | None, dict[str, float]]:
    """The step and the losses that another program saved."""
    entries = raw.entries
    if raw.path.name == "model.pt":  # a bare state dict, from a trainer that keeps the rest beside it
        with suppress(SlmError):  # the model does not depend on it
            entries = location.folder.read_json("meta.json") | entries
    steps = list(numbers_in(entries, STEP_KEYS).values())
    return int(steps[0]) if steps else None, numbers_in(entries, LOSS_KEYS)
