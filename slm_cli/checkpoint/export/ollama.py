"""A GGUF file and a Modelfile under which Ollama gives a conversation the ids that `slm chat` does.

Ollama runs most architectures with llama.cpp, but Qwen3 and Gemma 3 with an engine of its own, whose
tokenizers and defaults differ. It takes its template from the Modelfile, in Go's template language.
"""

import logging
from pathlib import Path
from typing import NoReturn

from slm_cli.arch.config import ModelConfig
from slm_cli.checkpoint.export.gguf import write_gguf
from slm_cli.checkpoint.export.gguf_vocabulary import Vocabulary, gguf_vocabulary, unused_name
from slm_cli.checkpoint.export.go_template import NoGoTemplate, learn_go_template
from slm_cli.checkpoint.gguf_config import choose_gguf_family, stated_sampling
from slm_cli.checkpoint.gguf_tokenizer import IDLE_MERGE, STOPS_BY_NAME, TokenType
from slm_cli.checkpoint.weights import Checkpoint
from slm_cli.errors import SlmError
from slm_cli.text.templates import template_source
from slm_cli.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_CONTEXT = 8192  # Ollama allocates the whole cache at the start
# Ollama's name for each sampling rule, and the value that turns it off, as it is in slm by default.
_SAMPLING = {
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 0),
    "repetition_penalty": ("repeat_penalty", 1),
    "temperature": ("temperature", None),  # the defaults agree
}
_GEMMA_SIZES = (34, 48, 62)  # numbers of layers for which Ollama overrules the file's RoPE scaling with 8


def write_ollama(model: Path, modelfile: Path, checkpoint: Checkpoint, dtype: str | None) -> None:
    """The two files must end up in one folder."""
    source, tokenizer = checkpoint.source, checkpoint.tokenizer
    if not tokenizer.chat_template:
        tokenizer = tokenizer.with_settings(chat_template=template_source(tokenizer))
        log.warning("%s has no chat template, so Ollama gets the plain one that `slm chat` uses.", source)
    family, config = choose_gguf_family(source, checkpoint.config)
    assert family.gguf
    architecture = family.gguf.architecture
    vocabulary = gguf_vocabulary(tokenizer, only_for_chat=True)
    _check_tokenizer(source, architecture, tokenizer, vocabulary)
    _check_config(source, architecture, config)

    added_start = tokenizer.template_tokens["bos_token"] if vocabulary["add_bos_token"] else ""
    try:
        template = learn_go_template(
            tokenizer.with_settings(chat_template=vocabulary["template"]), added_start
        )
        go_source = template.source()
    except NoGoTemplate as cause:
        _refuse(source, f"its chat template has no equal in a Modelfile, since {cause}")
    if architecture == "qwen3" and template.thoughts == "kept" and tokenizer.token_id("<think>") is not None:
        log.warning("Ollama removes <think> blocks from this model's earlier replies; its template does not.")
    if architecture == "qwen3":
        log.info("For Qwen3, Ollama 0.24 may split a long run of one character, such as dashes, differently.")
    _match_stop_tokens(source, tokenizer, vocabulary, added_start + go_source)

    write_gguf(model, checkpoint, dtype, family, config, vocabulary)
    modelfile.write_text(_modelfile(model.name, checkpoint, config, go_source), "utf-8", newline="\n")


def _check_tokenizer(source: str, architecture: str, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
    is_scored = "scores" in vocabulary
    if is_scored and TokenType.BYTE not in vocabulary["token_type"]:
        _refuse(source, "its vocabulary has no byte fallback, so a character outside it would crash Ollama")
    if tokenizer.encode("x²") == tokenizer.encode("x2"):
        _refuse(source, "its tokenizer normalises text (NFKC), which Ollama does not")
    # Without merges, it does not matter how text is split into words.
    pre_tokenizer = None if vocabulary.get("merges") == [IDLE_MERGE] else vocabulary.get("pre", "none")
    if architecture == "qwen3" and pre_tokenizer not in (None, "qwen2"):
        _refuse(source, "Ollama splits the text of every Qwen3 model as Qwen's tokenizer does")
    is_like_gemma = not vocabulary["add_space_prefix"] if is_scored else pre_tokenizer is None
    if architecture == "gemma3" and not is_like_gemma:
        _refuse(source, "Ollama splits the text of every Gemma 3 model as Gemma's tokenizer does")


def _check_config(source: str, architecture: str, config: ModelConfig) -> None:
    """Ollama's own engine reads only some of the file's settings."""
    if architecture in ("qwen3", "gemma3") and config.rope_scaling == "yarn":
        _refuse(source, f"Ollama leaves YaRN's attention factor out of a {architecture} model")
    if architecture != "gemma3":
        return
    if not config.sliding_window or config.global_layers != tuple(range(5, config.n_layer, 6)):
        _refuse(source, "Ollama gives a Gemma 3 model a sliding window in all layers but each sixth")
    if config.n_layer in _GEMMA_SIZES and (config.rope_scaling, config.rope_factor) != ("linear", 8):
        _refuse(source, f"Ollama scales RoPE by 8 in every Gemma 3 model of {config.n_layer} layers")


def _match_stop_tokens(source: str, tokenizer: Tokenizer, vocabulary: Vocabulary, written: str) -> None:
    """Edit `vocabulary` so that Ollama stops at our stop tokens and no others. The template has `written`."""
    if not tokenizer.stop_ids:
        _refuse(source, "it has no stop token, so a reply would never end")
    vocabulary.setdefault("eot_token_id", tokenizer.eos_id)  # for Gemma 3, Ollama otherwise takes id 106
    in_header = [vocabulary.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
    if left_out := set(tokenizer.stop_ids).difference(in_header, tokenizer.controls.values()):
        _refuse(source, f"Ollama cannot be told to stop at the ordinary token {min(left_out)} as well")
    tokens = vocabulary["tokens"] = list(vocabulary["tokens"])
    for name, token in tokenizer.controls.items():
        if name in STOPS_BY_NAME and token not in tokenizer.stop_ids:
            if name in written:
                _refuse(source, f"Ollama would stop at {name}, which this model does not stop at")
            # No conversation holds it, and without its name it does not stop.
            tokens[token], vocabulary["token_type"][token] = unused_name(token), int(TokenType.UNUSED)


def _modelfile(model_name: str, checkpoint: Checkpoint, config: ModelConfig, template: str) -> str:
    tokenizer, sampling = checkpoint.tokenizer, stated_sampling(checkpoint.info)
    parameters: list[tuple[str, object]] = [("num_ctx", min(config.block_size, _MAX_CONTEXT))]
    parameters += [(theirs, sampling.get(ours, off)) for ours, (theirs, off) in _SAMPLING.items()]
    # These also replace the stop strings that Ollama would guess from the file's Jinja template.
    parameters += [
        ("stop", f'"{name}"') for name, token in tokenizer.controls.items() if token in tokenizer.stop_ids
    ]
    lines = [
        "# ollama create NAME -f Modelfile",
        f"FROM ./{model_name}",
        *(f"PARAMETER {name} {value}" for name, value in parameters if value is not None),
        f'TEMPLATE """{template}"""',
    ]
    return "\n".join(lines) + "\n"


def _refuse(source: str, cause: str) -> NoReturn:
    raise SlmError(
        f"Ollama would not run {source} as `slm chat` does: {cause}. Use `slm serve` for this model."
    )
