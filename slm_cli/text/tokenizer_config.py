"""What the files that transformers saves beside a vocabulary say: its special tokens and chat template.

tokenizer_config.json is the authority. The older special_tokens_map.json and added_tokens.json, and the
model's config.json, fill in what it leaves out.
"""

import logging
from collections.abc import Mapping
from typing import Any

from slm_cli.errors import SlmError
from slm_cli.files import DamagedFile
from slm_cli.hub import ModelFolder
from slm_cli.text.pipeline import AddedToken, added_token
from slm_cli.text.subword import HuggingFace, SentencePiece
from slm_cli.text.tokenizer import SURROGATE, TURN_END_TOKENS, PrependScheme, Tokenizer

log = logging.getLogger(__name__)

_CONFIG = "tokenizer_config.json"
_MAX_ADDED_TOKENS = 1 << 20
_UNNAMED_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_MATCHING_FLAGS = ("normalized", "single_word", "lstrip", "rstrip")


def apply_tokenizer_config(vocabulary: Tokenizer, folder: ModelFolder) -> Tokenizer:
    """`vocabulary`, which came from a file in `folder`, with all that the other files there say of it."""
    config = _read_config(folder)
    model_config = folder.read_json("config.json")
    if "model_type" not in model_config:  # some other program's file of that name
        model_config = {}
    named = _named_tokens(config)
    tokenizer = _with_added_tokens(vocabulary, folder, config, named, model_config.get("vocab_size"))
    named = {role: name for role, name in named.items() if tokenizer.token_id(name) is not None}
    tokenizer = tokenizer.with_settings(
        eos_id=tokenizer.token_id(named["eos_token"]) if "eos_token" in named else vocabulary.eos_id,
        special_tokens=named,
        chat_template=_chat_template(folder, config),
        refuses_dropped_text=vocabulary.refuses_dropped_text,
    )
    tokenizer = tokenizer.with_settings(bos_id=_bos_id(tokenizer, config, model_config))
    return apply_model_config(tokenizer, model_config, folder.read_json("generation_config.json"))


def apply_model_config(
    tokenizer: Tokenizer, model_config: Mapping[str, Any], generation_config: Mapping[str, Any]
) -> Tokenizer:
    """Stop where `generate` does or a turn ends, and take the model's padding token if none is named."""
    ends = generation_config.get("eos_token_id", model_config.get("eos_token_id"))
    ends = [tokenizer.eos_id, *tokenizer.stop_ids, *(ends if isinstance(ends, list) else [ends])]
    # Many published configs leave out the token that ends a reply, which would then run on into a new turn.
    template = tokenizer.chat_template or ""
    ends += [tokenizer.controls.get(name) for name in TURN_END_TOKENS if name in template]
    stop_ids = list(dict.fromkeys(end for end in ends if _is_id(end, tokenizer)))
    named, pad_id = tokenizer.special_tokens, model_config.get("pad_token_id")
    if tokenizer.pad_id is None and _is_id(pad_id, tokenizer):
        pad_token = tokenizer.token_name(model_config["pad_token_id"])
        named = named | {"pad_token": pad_token} if pad_token else named
    return tokenizer.with_settings(eos_id=next(iter(stop_ids), None), stop_ids=stop_ids, special_tokens=named)


def _is_id(value: object, tokenizer: Tokenizer) -> bool:
    return type(value) is int and 0 <= value < tokenizer.size


def _read_config(folder: ModelFolder) -> dict[str, Any]:
    """tokenizer_config.json. In a folder from before transformers 4.34, two more files complete it."""
    config = folder.read_json(_CONFIG)
    if "added_tokens_decoder" in config:
        return config
    older = folder.read_json("special_tokens_map.json")
    config |= {key: value for key, value in older.items() if not config.get(key)}
    if added := folder.read_json("added_tokens.json"):
        config["added_tokens_decoder"] = {str(token): {"content": name} for name, token in added.items()}
    return config


def _content(entry: object) -> str | None:
    """A token is written as its text, or as an object that holds it."""
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) and content and not SURROGATE.search(content) else None


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """By role: bos_token, eos_token, pad_token, and those of the model's own, such as image_token."""
    entries = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        entries |= {
            key: value for key, value in config["extra_special_tokens"].items() if key.endswith("_token")
        }
    return {role: name for role, entry in entries.items() if (name := _content(entry))}


def _with_added_tokens(
    vocabulary: Tokenizer,
    folder: ModelFolder,
    config: Mapping[str, Any],
    named: Mapping[str, str],
    model_rows: object,
) -> Tokenizer:
    tokens = [
        token for token in _declared_tokens(vocabulary, folder, config, named) if _is_new(vocabulary, token)
    ]
    if isinstance(model_rows, int):
        # Some models list a token that their embedding has no row for. Nothing can have been learnt of it.
        vocabulary = _without_controls_past(vocabulary, model_rows)
        limit = max(model_rows, vocabulary.size)
        if unusable := [token["content"] for token in tokens if token["id"] >= limit]:
            log.info("The model %s has no row for %s, which stays plain text.", folder.name, unusable[:6])
        tokens = [token for token in tokens if token["id"] < limit]
    prepend_scheme = _prepend_scheme(vocabulary, config)
    if not tokens and not prepend_scheme:
        return vocabulary

    # Both libraries number new tokens consecutively, so placeholders fill any gaps.
    by_id = {token["id"]: token for token in tokens}
    size = max(vocabulary.size, max(by_id, default=0) + 1)
    for gap in set(range(vocabulary.size, size)) - by_id.keys():
        by_id[gap] = added_token(gap, f"<|unused_{gap}|>", special=True)
    in_order = [by_id[token] for token in sorted(by_id)]
    return type(vocabulary)(vocabulary.data, size, added_tokens=in_order, prepend_scheme=prepend_scheme)


def _without_controls_past(vocabulary: Tokenizer, rows: int) -> Tokenizer:
    """Gemma's text models share a tokenizer.json that ends in a token for images."""
    beyond = range(rows, vocabulary.size)
    if not (isinstance(vocabulary, HuggingFace) and rows > 0 and beyond):
        return vocabulary
    if not vocabulary.pipeline.special_ids.issuperset(beyond):
        return vocabulary
    shorter = HuggingFace(vocabulary.data, rows)
    shorter.pipeline = vocabulary.pipeline  # which takes seconds to load again
    return shorter


def _declared_tokens(
    vocabulary: Tokenizer, folder: ModelFolder, config: Mapping[str, Any], named: Mapping[str, str]
) -> list[AddedToken]:
    """Every token that the config lists or names, with its id."""
    special = list(named.values())
    pad_token = named.get("pad_token")
    if pad_token and special.count(pad_token) == 1 and vocabulary.token_id(pad_token) is not None:
        special.remove(pad_token)  # some models pad with an ordinary token such as "!", which must stay text
    for key in _UNNAMED_TOKEN_LISTS:
        if isinstance(config.get(key), list):
            special += filter(None, map(_content, config[key]))

    tokens: dict[str, AddedToken] = {}
    listed = config.get("added_tokens_decoder") or {}
    if not isinstance(listed, dict):
        raise DamagedFile(f"{folder.name}/{_CONFIG}", "its added_tokens_decoder is not a JSON object")
    for key, entry in listed.items():
        name = _content(entry)
        is_id = key.isascii() and key.isdecimal() and len(key) < 10
        if not (
            name and isinstance(entry, dict) and is_id and int(key) < vocabulary.size + _MAX_ADDED_TOKENS
        ):
            raise DamagedFile(
                f"The list of added tokens in {folder.name}", f"the entry {key[:20]!r} is no token"
            )
        if _contradicts(vocabulary, int(key), name):
            log.warning(
                "%s lists %r as token %s, but the vocabulary file says otherwise, and is followed.",
                folder.name, name, key,
            )  # fmt: skip
            continue
        tokens[name] = added_token(int(key), name, special=bool(entry.get("special")) or name in special)
        tokens[name].update({flag: bool(entry.get(flag)) for flag in _MATCHING_FLAGS})  # type: ignore[typeddict-item]

    next_id = max([vocabulary.size, *(token["id"] + 1 for token in tokens.values())])
    for name in special:
        if name not in tokens:
            token = vocabulary.token_id(name)
            if token is None:
                token, next_id = next_id, next_id + 1
            tokens[name] = added_token(token, name, special=True)
    return list(tokens.values())


def _contradicts(vocabulary: Tokenizer, token: int, name: str) -> bool:
    """SentencePiece's reserved pieces may be given new names, as transformers allows. Nothing else may."""
    if (known := vocabulary.token_id(name)) is not None:
        return known != token
    return token < vocabulary.size and not isinstance(vocabulary, SentencePiece)


def _is_new(vocabulary: Tokenizer, token: AddedToken) -> bool:
    """Whether the vocabulary file lacks the token, or lacks that it is one to match whole or a control."""
    if vocabulary.token_id(token["content"]) is None:
        return True
    if isinstance(vocabulary, HuggingFace):
        pipeline = vocabulary.pipeline
        return token["id"] not in (pipeline.special_ids if token["special"] else pipeline.added_tokens)
    return (
        token["special"] and token["content"] not in vocabulary.controls and token["id"] != vocabulary.unk_id
    )


def _prepend_scheme(vocabulary: Tokenizer, config: Mapping[str, Any]) -> PrependScheme | None:
    """A tokenizer.json says itself where its leading space goes; a SentencePiece model leaves it open."""
    if not (isinstance(vocabulary, SentencePiece) and config and vocabulary.adds_space):
        return None
    if config.get("add_prefix_space") is False:
        return "never"
    is_legacy_by_default = not str(config.get("tokenizer_class")).startswith("Llama")
    return None if config.get("legacy", is_legacy_by_default) else "first"


def _bos_id(tokenizer: Tokenizer, config: Mapping[str, Any], model_config: Mapping[str, Any]) -> int | None:
    """`add_bos_token` decides whether texts start with BOS. Without it, the vocabulary's own default does."""
    if isinstance(tokenizer, HuggingFace):
        own = _post_processor_bos(tokenizer)
        by_default = own is not None
    else:
        own = tokenizer.usual_bos_id
        by_default = bool(config or model_config)  # as in Llama; a lone .model file says nothing
    wanted = config.get("add_bos_token")
    if not (by_default if wanted is None else wanted):
        return None
    if wanted is None and isinstance(tokenizer, HuggingFace):
        return own
    named = tokenizer.special_tokens.get("bos_token")
    candidates = (tokenizer.token_id(named) if named else None, model_config.get("bos_token_id"), own)
    return next((token for token in candidates if _is_id(token, tokenizer)), None)


def _post_processor_bos(tokenizer: HuggingFace) -> int | None:
    """What tokenizer.json itself puts before each text."""
    if not tokenizer.pipeline.encode("", post_process=True):
        return None
    # The post-processor adds something. Only a text that has tokens shows on which side.
    ordinary = (tokenizer.decode([token]).strip() for token in reversed(range(tokenizer.size)))
    text = next(filter(str.isalnum, ordinary), "a")
    framed, plain = tokenizer.pipeline.encode(text, post_process=True), tokenizer.pipeline.encode(text)
    return framed[0] if framed[:1] != plain[:1] else None


def _chat_template(folder: ModelFolder, config: Mapping[str, Any]) -> str | None:
    if path := folder.find_optional("chat_template.jinja"):
        try:
            return path.read_text("utf-8-sig")
        except UnicodeError:
            raise SlmError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    template = config.get("chat_template") or folder.read_json("chat_template.json").get("chat_template")
    if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
        template = {str(entry.get("name")): entry.get("template") for entry in template}
    if isinstance(template, dict):  # several, by name
        template = template.get("default", next(iter(template.values()), None))
    if template is not None and not isinstance(template, str):
        raise DamagedFile(f"{folder.name}/{_CONFIG}", "its chat_template is not text")
    return template or None
