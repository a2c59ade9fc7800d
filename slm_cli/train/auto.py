"""`preset = "auto"`: the vocabulary and the size of SmolGPT that suit this data, device and budget."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from slm_cli.arch.config import ModelConfig
from slm_cli.arch.tensors import parameters_by_component
from slm_cli.arch.zoo import preset
from slm_cli.data.corpus import open_folder
from slm_cli.data.documents import open_reader
from slm_cli.data.prepare import prepared_tokenizer
from slm_cli.data.rows import InputFile
from slm_cli.data.sources import Source
from slm_cli.errors import SlmError
from slm_cli.numbers import short_bytes, short_count
from slm_cli.recipe import Recipe, TokenizerSection
from slm_cli.settings import ConfigError
from slm_cli.train.initial import planned_vocab_size

AUTO_BASE = "smolgpt"

# Layers and width. Short runs want shallow models, whose steps are mostly matrix products.
_LADDER = (
    (1, 48), (1, 64), (2, 64), (2, 96), (2, 128), (3, 128), (4, 128), (4, 192), (4, 256), (6, 256), (6, 384),
    (8, 512), (12, 640), (12, 768), (16, 1024),
)  # fmt: skip
# The fewest tokens for each parameter of the blocks: 4 at 200,000 parameters, rising slowly to 16 at 200M.
_TOKENS_PER_PARAMETER, _REFERENCE_PARAMETERS, _GROWTH = 4, 200_000, 0.2
_MAX_EPOCHS = 30
_MAX_PARAMETERS_PER_TOKEN = 100
_BYTES = 257
_COMPRESSION_RATIO = 3
_HEADROOM = 2  # data is prepared for this many times the predicted budget

Budget = Callable[[ModelConfig], float]
"""How many tokens a model would be trained on."""


@dataclass(frozen=True)
class AutoChoices:
    """Saved with the run, since timing the device again could give others."""

    model: dict[str, Any]
    vocab_size: int | None
    """None if the recipe or prepared data names the tokenizer."""
    data_share: float
    max_data_tokens: int | None
    reason: str

    def apply(self, recipe: Recipe) -> Recipe:
        """What the recipe says itself stays."""
        tokenizer = recipe.tokenizer
        if self.vocab_size and tokenizer == TokenizerSection():
            trained = TokenizerSection("sentencepiece", self.vocab_size, exact_size=False)
            tokenizer = TokenizerSection("bytes") if self.vocab_size == _BYTES else trained
        data = recipe.data
        if self.max_data_tokens and not data.sample_share:
            data = replace(data, sample_share=self.data_share, sample_tokens=self.max_data_tokens)
        model = self.model | recipe.model
        return replace(recipe, preset=AUTO_BASE, model=model, tokenizer=tokenizer, data=data)


class _Candidate(NamedTuple):
    model: dict[str, Any]
    config: ModelConfig
    tokens: float  # that it would train on
    data_tokens: float


def choose_model(recipe: Recipe, sources: Sequence[Source], tokens_in_time: Budget) -> AutoChoices:
    """Climb a ladder of sizes while the budget still trains the next one well."""
    train = recipe.train
    if train.steps:
        raise ConfigError(
            'model.preset = "auto" picks the batch too, so give --minutes or train.tokens, not steps.'
        )
    data_bytes = sum(map(_text_bytes, sources))
    is_chat = any(map(_holds_conversations, sources))
    given_vocabulary = _given_vocabulary(recipe, sources)

    def candidate(layers: int, width: int) -> _Candidate:
        layers, width = recipe.model.get("n_layer", layers), recipe.model.get("n_embd", width)
        vocab_size = given_vocabulary or _vocab_size(width, data_bytes)
        data_tokens = data_bytes / _bytes_per_token(vocab_size)
        model = _model_settings(layers, width, is_chat)
        # A head of its own learns sooner, unless it has more weights than the data has tokens to fit them.
        model["tied"] = vocab_size * width > data_tokens
        if recipe.model.keys() & {"n_embd", "head_dim", "n_kv_head"}:
            del model["n_head"]  # the preset's proportions then give heads that fit
        config = preset(AUTO_BASE, **model | recipe.model, vocab_size=vocab_size)
        if train.minutes:
            return _Candidate(model, config, tokens_in_time(config), data_tokens)
        return _Candidate(model, config, train.tokens or (train.epochs or 1) * data_tokens, data_tokens)

    chosen, limit = candidate(*_LADDER[0]), "it is the largest on offer"
    for layers, width in _LADDER[1:]:
        larger = candidate(layers, width)
        if obstacle := _obstacle(larger):
            limit = f"a larger one would {obstacle}"
            break
        chosen = larger

    model, config, tokens, data_tokens = chosen
    share = min(1.0, _HEADROOM * tokens / data_tokens) if math.isfinite(data_tokens) else 1.0
    amount = short_bytes(data_bytes) if math.isfinite(data_bytes) else "a stream"
    reason = (
        f"A model with {config.shape_in_words} can train on about {short_count(tokens)} tokens here, "
        f"and {limit}. Its vocabulary and context follow its width and {amount} of text."
    )
    if share < 1:
        reason += f" An even sample of {share:.1%} of that text is all that it can use."
    max_data_tokens = math.ceil(2 * _HEADROOM * tokens) if share < 1 else None
    return AutoChoices(model, None if given_vocabulary else config.vocab_size, share, max_data_tokens, reason)


def _obstacle(candidate: _Candidate) -> str | None:
    """Why this model is too large, if it is."""
    parameters = _block_parameters(candidate.config)
    if parameters > _MAX_PARAMETERS_PER_TOKEN * candidate.data_tokens:
        return "only memorise the text"
    needed = _TOKENS_PER_PARAMETER * parameters * (parameters / _REFERENCE_PARAMETERS) ** _GROWTH
    # Once the data is repeated very often, more epochs gain less than a larger model does.
    if candidate.tokens < min(needed, _MAX_EPOCHS * candidate.data_tokens):
        return "see too few tokens"
    return None


def _model_settings(layers: int, width: int, is_chat: bool) -> dict[str, Any]:
    """A small model cannot use a long context, and pays for it in attention. Conversations must fit whole."""
    context = max(64, 2 ** round(math.log2(width * layers / 4)))
    context = min(max(context, 512 if is_chat else 0), 1024)
    head_dim = 32 if width % 32 == 0 else 16
    if width >= 256:
        head_dim = 64
    return {
        "n_layer": layers,
        "n_embd": width,
        "n_head": width // head_dim,
        "block_size": context,
        "rope_theta": 1000.0 if context <= 128 else 10_000.0,
    }


def _vocab_size(width: int, data_bytes: float) -> int:
    """The head should cost about what the blocks do, and each piece should occur dozens of times."""
    size = 2 ** round(math.log2(max(1, min(40 * width, data_bytes / 140, 32_768))))
    return size if size >= 512 else _BYTES


def _bytes_per_token(vocab_size: int) -> float:
    """Typical of prose: 1 for bytes, 2.4 for 1,024 pieces, 4.4 for 32,768."""
    return 1.0 if vocab_size <= _BYTES else max(1.0, 0.4 * math.log2(vocab_size) - 1.6)


def _block_parameters(config: ModelConfig) -> int:
    components = parameters_by_component(config)
    return components["attention"] + components["feed-forward"]


def _given_vocabulary(recipe: Recipe, sources: Sequence[Source]) -> int | None:
    if recipe.tokenizer != TokenizerSection():
        return planned_vocab_size(recipe)
    brought = next(filter(None, map(prepared_tokenizer, sources)), None)
    if brought is None and any(source.is_token_files for source in sources):
        return recipe.vocab_size()  # GPT-2's, as for every recipe
    return brought.size if brought else None


def _text_bytes(source: Source) -> float:
    """About how much text a source holds, found without reading it."""
    if source.is_stream:
        return math.inf
    if source.is_prepared:
        corpus = open_folder(source.path).corpus
        return len(corpus) * _bytes_per_token(corpus.tokenizer.size)
    sizes = [
        (path.stat().st_size, InputFile(path).is_compressed or path.suffix == ".parquet")
        for path in source.files
    ]
    total = sum(size * _COMPRESSION_RATIO if is_packed else size for size, is_packed in sizes)
    return max(1, 2 * total if source.is_token_files else total)


def _holds_conversations(source: Source) -> bool:
    if source.is_stream or source.is_token_files:
        return False
    if source.is_prepared:
        return open_folder(source.path).corpus.is_chat
    reader = open_reader(source)
    with suppress(SlmError), closing(reader.read()) as records:  # preparing reports every bad file at once
        next(records, None)
    return bool(reader.is_chat)
