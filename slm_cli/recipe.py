"""Recipes: the TOML files that describe a training run. A value of None or "auto" is chosen later."""

import logging
import os
import tomllib
import zlib
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from slm_cli.arch.config import ModelConfig, parse_settings
from slm_cli.arch.zoo import preset
from slm_cli.errors import SlmError, suggest
from slm_cli.files import shipped, user_path
from slm_cli.settings import (
    ConfigError,
    Count,
    Fraction,
    Natural,
    Positive,
    ProperFraction,
    Range,
    parse_section,
)
from slm_cli.shell import quote

MAX_RECIPE_BYTES = 16 << 20
BUDGETS = ("steps", "tokens", "epochs", "minutes")
AUTO_PRESET = "auto"
DEFAULT_PIECES = 32_000
BUILT_IN_TOKENIZERS = ("gpt2", "bytes")
FREE_SETTINGS = (
    "log_every", "eval_every", "save_every", "save_minutes", "micro_batch", "precision", "compile",
    "activation_checkpointing",
)  # fmt: skip
"""The keys of [train] that may change when a run resumes."""
NOTES, NOTES_VERSION = "run", 1
"""The section in which a run's own recipe.toml keeps notes (`train/resolved.py`), and its format."""
_CHOSEN_IF_UNSET = (
    "batch_tokens", "context", "beta", "lora_alpha", "lr", "warmup_steps", "eval_tokens", "log_every",
    "eval_every", "save_every",
)  # fmt: skip
_NOTE_KEYS = {"version", "recipe", "folder", "budget", "starting_model", "dataset_commits", "chosen"}
_PATH_LISTS = ("source", "exclude")  # keys of [data] that take one text or a list of them
_NANOGPT_NAMES = {
    "max_iters": "steps", "max_steps": "steps", "learning_rate": "lr", "warmup_iters": "warmup_steps",
    "min_lr": "final_lr_fraction", "eval_iters": "eval_tokens", "eval_interval": "eval_every",
    "log_interval": "log_every", "out_dir": "out", "dtype": "precision", "batch_size": "batch_tokens",
    "gradient_accumulation_steps": "batch_tokens",
}  # fmt: skip

log = logging.getLogger(__name__)

Assignment = tuple[str, str, Any]
"""A section, a key and its value, which may be text as typed on the command line."""

Tables = dict[str, dict[str, Any]]
"""A recipe as TOML gives it, section by section."""


@dataclass(frozen=True)
class TokenizerSection:
    kind: Literal["gpt2", "sentencepiece", "bytes", "words"] | None = None
    vocab_size: Count | None = None
    exact_size: bool | None = None
    path: str | None = None
    words: tuple[str, ...] | None = None

    @property
    def implied_kind(self) -> str:
        return self.kind or ("words" if self.words else "sentencepiece" if self.vocab_size else "gpt2")


@dataclass(frozen=True)
class DataSection:
    source: tuple[str, ...] = ()
    weights: tuple[Positive, ...] = ()
    exclude: tuple[str, ...] = ()
    val_source: str | None = None
    val_fraction: ProperFraction | None = None
    text_field: str = "text"
    encoding: str = "utf-8"
    sample_share: Annotated[float, Range(0, 1, open_low=True)] | None = None
    sample_tokens: Count | None = None


@dataclass(frozen=True)
class TrainSection:
    steps: Count | None = None
    tokens: Count | None = None
    epochs: Annotated[float, Range(0, 10**9, open_low=True)] | None = None
    minutes: Annotated[float, Range(0, 10**7, open_low=True)] | None = None
    batch_tokens: Annotated[int, Range(1, 1 << 27)] | None = None
    context: Count | None = None
    task: Literal["sft", "dpo"] = "sft"
    beta: Positive | None = None
    lora_rank: Annotated[int, Range(0, 1024)] = 0
    lora_alpha: Positive | None = None
    freeze_embeddings: bool | Literal["auto"] = "auto"
    rehearsal: Annotated[float, Range(0, 0.9)] | Literal["auto"] = "auto"
    optimizer: Literal["auto", "muon", "adamw"] = "auto"
    lr: Positive | None = None
    weight_decay: Annotated[float, Range(0)] | Literal["auto"] = "auto"
    embedding_decay: Annotated[float, Range(0)] | Literal["auto"] = "auto"
    average: Fraction | Literal["auto"] = "auto"
    grad_clip: Annotated[float, Range(0)] = 1.0
    warmup_steps: Natural | None = None
    schedule: Literal["linear", "cosine"] = "linear"
    decay_fraction: Fraction = 1.0
    final_lr_fraction: Fraction = 0.0
    seed: Natural = 0
    eval_tokens: Count | None = None
    init_from: str | None = None
    base: str | None = None
    out: str | None = None
    log_every: Count | None = None
    eval_every: Count | None = None
    save_every: Count | None = None
    save_minutes: Positive = 10.0
    micro_batch: Count | Literal["auto"] = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    activation_checkpointing: bool = False


@dataclass(frozen=True)
class LogSection:
    prompt: str = ""
    tensorboard: bool = False
    wandb: str | None = None


SECTIONS = {"tokenizer": TokenizerSection, "data": DataSection, "train": TrainSection, "log": LogSection}


@dataclass(frozen=True)
class Recipe:
    name: str
    preset: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    tokenizer: TokenizerSection = field(default_factory=TokenizerSection)
    data: DataSection = field(default_factory=DataSection)
    train: TrainSection = field(default_factory=TrainSection)
    log: LogSection = field(default_factory=LogSection)
    assigned: frozenset[tuple[str, str]] = frozenset()  # what came from the command line

    @property
    def out(self) -> Path:
        return user_path(self.train.out or f"runs/{self.name}")

    def assigned_keys(self, section: str) -> set[str]:
        return {key for assigned_section, key in self.assigned if assigned_section == section}

    def model_config(self, vocab_size: int | None = None) -> ModelConfig:
        """The model, for a vocabulary of `vocab_size` or else of the size that the recipe implies."""
        if self.preset is None:
            raise ConfigError(
                f"Recipe {self.name} names no model. Give the one to start from with --init-from, "
                'or add preset = "smolgpt" under [model].'
            )
        if self.preset == AUTO_PRESET:
            raise ConfigError(
                f"The model of recipe {self.name} depends on the data and the device. "
                "To see it, add --dry-run to its slm train command."
            )
        return preset(self.preset, **self.model, vocab_size=vocab_size or self.vocab_size())

    def vocab_size(self) -> int:
        """As [tokenizer] gives it, without training one."""
        section = self.tokenizer
        if section.path:
            from slm_cli.text.vocabularies import load_tokenizer

            return load_tokenizer(section.path).size
        sizes = {"gpt2": 50257, "bytes": 257, "words": len(section.words or ())}
        return sizes.get(section.implied_kind, section.vocab_size or DEFAULT_PIECES)


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("recipes").glob("*.toml"))}


def find_recipe(name: str) -> Path | None:
    """The TOML file that `name` stands for: a path, or else a shipped recipe."""
    path = user_path(name)
    if path.suffix.lower() == ".toml" and path.is_file():
        return path
    return shipped_recipes().get(path.stem) if name in (path.stem, f"recipes/{path.stem}.toml") else None


def load_recipe(name: str, assignments: Iterable[Assignment] = ()) -> Recipe:
    """Read and check a recipe, after applying each (section, key, value) of `assignments`."""
    path = find_recipe(name) or user_path(name)
    if not path.is_file():
        raise SlmError(f"No recipe {name}: not a file, nor a shipped one. {suggest(name, shipped_recipes())}")
    try:
        tables = read_tables(path)
    except ConfigError:
        if path.suffix.lower() == ".toml":
            raise
        raise ConfigError(
            f"{name} is not a recipe, which is a TOML file. "
            f"To train on it: slm train auto --data {quote(name)}"
        ) from None
    return build_recipe(name, tables, assignments)


def read_tables(path: Path) -> Tables:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise ConfigError(
            f"{path}: too large for a recipe (over {MAX_RECIPE_BYTES >> 20} MB). Text goes to --data."
        )
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text. Save the recipe as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path}: not valid TOML: {error}. "
            "Put text in straight quotes, and Windows paths in 'single quotes'."
        ) from None
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise ConfigError(f"{path}: {name} must stand under a section heading such as [train].")
    return tables


def build_recipe(file: str, tables: Tables, assignments: Iterable[Assignment] = ()) -> Recipe:
    """Check `tables`, which come from `file`, after applying `assignments`."""
    try:
        return _build(Path(file).stem, deepcopy(tables), list(assignments))
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _build(name: str, tables: Tables, assignments: list[Assignment]) -> Recipe:
    if has_notes(tables):
        _apply_notes(tables.pop(NOTES), tables, assignments)
    for section in (*tables, *(section for section, _, _ in assignments)):
        if section not in ("model", *SECTIONS):
            raise ConfigError(f"Unknown section [{section}]. {suggest(section, ('model', *SECTIONS))}")
    _apply(assignments, tables)

    model = dict(tables.get("model", {}))
    preset_name = model.pop("preset", None)
    for table, keys in ((model, ["dropout"]), (tables.get("train", {}), _CHOSEN_IF_UNSET)):
        for key in [key for key in keys if str(table.get(key)).lower() == "auto"]:
            del table[key]
    if "vocab_size" in model:
        raise ConfigError("model.vocab_size follows the tokenizer. Set tokenizer.vocab_size instead.")
    _check_keys(tables)
    recipe = Recipe(
        name,
        preset=None if preset_name is None else str(preset_name).lower(),
        model=parse_settings(model),
        assigned=frozenset((section, key) for section, key, _ in assignments),
        **{key: kind(**parse_section(kind, key, tables.get(key, {}))) for key, kind in SECTIONS.items()},
    )
    _check(recipe)
    return recipe


def _check_keys(tables: Tables) -> None:
    known = {
        name: {key.name for key in fields(kind)} for name, kind in {"model": ModelConfig, **SECTIONS}.items()
    }
    known["model"] = known["model"] - {"vocab_size"} | {"preset"}
    for section, table in tables.items():
        for key in sorted(table.keys() - known[section]):
            ours = _NANOGPT_NAMES.get(key, key)
            meant = [f"{other}.{ours}" for other, keys in known.items() if ours in keys]
            hint = f"Did you mean {meant[0]}?" if meant else suggest(key, known[section])
            raise ConfigError(f"Unknown setting {section}.{key}. {hint}")


def has_notes(tables: Tables) -> bool:
    """Whether a run wrote this recipe."""
    return "version" in tables.get(NOTES, {})


def stamp(section: str, key: str, value: object) -> str:
    """A setting's name with a checksum of its value, which a search and replace in the file leaves alone."""
    return f"{section}.{key}@{zlib.crc32(ascii(value).encode()):08x}"


def _apply_notes(notes: dict[str, Any], tables: Tables, assignments: list[Assignment]) -> None:
    """In a run's own recipe, leave open again what slm chose for the occasion and nobody has edited."""
    if notes["version"] != NOTES_VERSION:
        raise ConfigError("a newer slm wrote this recipe. Upgrade slm to use it.")
    for key in notes.keys() - _NOTE_KEYS:
        raise ConfigError(f"{key} has no effect under [{NOTES}]. Move it to its section, such as [train].")
    chosen = notes["chosen"] if isinstance(notes.get("chosen"), list) else []
    for section, table in tables.items():
        tables[section] = {
            key: value for key, value in table.items() if stamp(section, key, value) not in chosen
        }
    own_preset = tables.get("model", {}).get("preset")
    for section, key, value in assignments:
        if (section, key) == ("model", "preset") and str(value).lower() != own_preset:
            raise ConfigError(
                "this recipe spells out the whole model, so another model.preset would not change it. "
                "Start from a shipped recipe, or change the model's settings one by one."
            )


def _apply(assignments: list[Assignment], tables: Tables) -> None:
    """Put what was typed in the place of what the file says. Only data.exclude adds to it."""
    typed_tokenizer = [(key, value) for section, key, value in assignments if section == "tokenizer"]
    if typed_tokenizer not in ([], [("kind", tables.get("tokenizer", {}).get("kind"))]):
        tables.pop("tokenizer", None)  # another vocabulary replaces the recipe's whole section
    data = tables.setdefault("data", {})
    data.update({key: [data[key]] for key in _PATH_LISTS if isinstance(data.get(key), str)})

    earlier: dict[tuple[str, str], str] = {}
    for section, key, typed in assignments:
        table = tables.setdefault(section, {})
        value = _unquoted(typed) if isinstance(typed, str) else typed
        if section == "data" and key in _PATH_LISTS and isinstance(value, str):
            value = _path_list(value)
        if (section, key) == ("data", "exclude") and isinstance(table.get(key), list):
            table[key] = [*table[key], *value]
            continue
        is_budget = section == "train" and key in BUDGETS
        if is_budget:
            for budget in BUDGETS:
                table.pop(budget, None)
        setting = f"{section}.{key}={','.join(map(str, typed)) if isinstance(typed, list) else typed}"
        slot = (section, "budget" if is_budget else key)
        if earlier.get(slot, setting) != setting:
            log.warning("%s replaces %s, which was given too.", setting, earlier[slot])
        earlier[slot], table[key] = setting, value


def _unquoted(text: str) -> str:
    """cmd.exe passes single quotes on."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _path_list(text: str) -> list[str]:
    """`["a", "b"]` or `[a, b]` is a list. Anything else is one path, whose spaces and commas are its own."""
    if not (text.startswith("[") and text.endswith("]")) or os.path.exists(text):  # noqa: PTH110
        return [text]
    with suppress(ValueError, RecursionError):
        return list(map(str, tomllib.loads(f"paths = {text}")["paths"]))
    return [_unquoted(item.strip()) for item in text[1:-1].split(",")]


def _check(recipe: Recipe) -> None:
    budgets = [f"train.{key}" for key in BUDGETS if getattr(recipe.train, key) is not None]
    if len(budgets) > 1:
        raise ConfigError(f"{' and '.join(budgets)} each set the length of the run. Keep one.")
    if recipe.tokenizer.kind == "words" and not recipe.tokenizer.words:
        raise ConfigError('tokenizer.kind = "words" needs the list in tokenizer.words.')
    for key, kind in (("path", "sentencepiece"), ("words", "words")):
        if getattr(recipe.tokenizer, key) and recipe.tokenizer.kind not in (None, kind):
            raise ConfigError(f"tokenizer.{key} does not go with kind {recipe.tokenizer.kind}. Keep one.")
    is_trained = recipe.tokenizer.implied_kind == "sentencepiece" and not recipe.tokenizer.path
    if recipe.tokenizer.exact_size is not None and not is_trained:
        raise ConfigError(
            "tokenizer.exact_size applies only to a trained vocabulary. Set its vocab_size too."
        )
    if (recipe.data.sample_share is None) != (recipe.data.sample_tokens is None):
        raise ConfigError("data.sample_share and data.sample_tokens go together. Give both, or neither.")
    if recipe.preset not in (None, AUTO_PRESET) and not recipe.train.init_from:
        recipe.model_config(vocab_size=1)
    _check_finetuning(recipe.train)


def _check_finetuning(train: TrainSection) -> None:
    is_dpo, rehearses = train.task == "dpo", train.rehearsal not in (0, "auto")
    for setting, is_used in (
        ("DPO", is_dpo),
        ("train.lora_rank", train.lora_rank),
        ("train.rehearsal", rehearses),
        ("train.base (--base)", train.base),
    ):
        if is_used and not train.init_from:
            raise ConfigError(f"{setting} needs a trained model to start from. Name one with --init-from.")
    if train.lora_alpha and not train.lora_rank:
        raise ConfigError("train.lora_alpha applies only to adapters. Set train.lora_rank too, or remove it.")
    if train.freeze_embeddings is False and train.lora_rank:
        raise ConfigError("Adapters always leave the embeddings frozen. Remove train.freeze_embeddings.")
    if train.beta and not is_dpo:
        raise ConfigError("train.beta applies only to DPO. Use slm train dpo, or remove it.")
    if rehearses and is_dpo:
        raise ConfigError("DPO does not rehearse. To stay closer to the starting model, raise train.beta.")
