"""tokenizer.json: running one with the `tokenizers` package, and the parts from which we write one.

Release 1.0 of the package changed its Python interface, and writes a format that transformers cannot
read yet. So `Pipeline` is the only code that calls the package, and definitions are built as plain JSON,
in the format that every release reads.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from slm_cli.errors import SlmError

Definition = dict[str, Any]
"""A parsed tokenizer.json, or one of its components."""

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The regular expressions with which byte-level vocabularies split text into words, before merging.
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN_PATTERN = _WORDS.replace("DIGITS", r"\p{N}")
LLAMA3_PATTERN = _WORDS.replace("DIGITS", r"\p{N}{1,3}")


class InvalidVocabulary(SlmError):
    """A vocabulary's library rejected it. A caller that knows the file's name says so instead."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The tokenizer cannot be loaded ({cause}). Use another copy of it.")
        self.cause = cause


class AddedToken(TypedDict):
    """A token that is matched whole, before the text is split. A special one is a control token."""

    id: int
    content: str
    special: bool
    normalized: bool
    single_word: bool
    lstrip: bool
    rstrip: bool


def added_token(token: int, content: str, *, special: bool) -> AddedToken:
    return AddedToken(
        id=token,
        content=content,
        special=special,
        normalized=False,
        single_word=False,
        lstrip=False,
        rstrip=False,
    )


class Pipeline:
    """A compiled tokenizer.json. It never pads or truncates, and reads control tokens' names as text."""

    def __init__(self, definition: str | Definition) -> None:
        import tokenizers

        text = definition if isinstance(definition, str) else json.dumps(definition)
        try:
            editable: Any = tokenizers.Tokenizer.from_str(text)
            if hasattr(editable, "compile"):  # tokenizers 1.0 and later
                editable.padding = editable.truncation = None
                self._compiled = editable.compile()
                self._options = {"encode_special_tokens": True}
                self._encode_batch = self._compiled.encode_batch
                added = self._compiled.added_tokens
            else:
                editable.no_padding()
                editable.no_truncation()
                editable.encode_special_tokens = True
                self._compiled, self._options = editable, {}
                self._encode_batch = editable.encode_batch_fast
                added = editable.get_added_tokens_decoder()
        except Exception as error:
            if not _is_rejection(error):
                raise
            if "Unknown tokenizer version" in str(error):
                raise SlmError(
                    f"This tokenizer.json was written by a newer `tokenizers` package than the installed "
                    f"{tokenizers.__version__}. Run `pip install --upgrade tokenizers`."
                ) from error
            raise InvalidVocabulary(str(error)) from error
        self.added_tokens: dict[int, str] = {index: token.content for index, token in added.items()}
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.is_byte_level = "ByteLevel" in repr(editable.decoder)

    def size(self) -> int:
        """One more than the highest id."""
        count: int = self._compiled.get_vocab_size(with_added_tokens=False)
        size = max(count, max(self.added_tokens, default=0) + 1)
        is_last = self.token(count) is None or count in self.added_tokens
        if count and self.token(count - 1) is not None and is_last and self.token(size) is None:
            return size
        ids: list[int] = list(self._compiled.get_vocab().values())  # slower, but right with gaps too
        return max(ids, default=-1) + 1

    def token(self, token: int) -> str | None:
        name: str | None = self._compiled.id_to_token(token)
        return name

    def id(self, name: str) -> int | None:
        token: int | None = self._compiled.token_to_id(name)
        return token

    def encode(self, text: str, *, post_process: bool = False) -> list[int]:
        """`post_process` adds what the definition puts around each text, such as BOS."""
        with _refusing_unknown_text():
            return list(self._compiled.encode(text, add_special_tokens=post_process, **self._options).ids)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        with _refusing_unknown_text():
            batch = self._encode_batch(list(texts), add_special_tokens=False, **self._options)
        return [encoding.ids for encoding in batch]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._compiled.decode(list(ids)))


def _is_rejection(error: Exception) -> bool:
    """Bad input raises a bare Exception before 1.0 and ValueError since. Anything else is our fault."""
    return type(error) is Exception or isinstance(error, ValueError)


@contextmanager
def _refusing_unknown_text() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (_is_rejection(error) and "unk" in str(error).lower()):
            raise
        raise SlmError(
            "The text holds something that is not in the tokenizer's vocabulary, which has no token for "
            f"unknown text ({error}). Remove it, or use another tokenizer."
        ) from error


def new_definition(model: Definition, **components: Any) -> Definition:
    """A whole tokenizer.json. The components that are not given are null."""
    optional = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    return {"version": "1.0", "added_tokens": [], **dict.fromkeys(optional), **components, "model": model}


def split_step(pattern: str) -> Definition:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_level_bpe(
    vocab: Mapping[str, int],
    merges: Sequence[Sequence[str]],
    *,
    pattern: str = GPT2_PATTERN,
    add_prefix_space: bool = False,
) -> Definition:
    """BPE over the bytes of each word that `pattern` finds, as in GPT-2."""
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": pattern == GPT2_PATTERN,  # which is built into this step
    }
    own_pattern = {"type": "Sequence", "pretokenizers": [split_step(pattern), byte_level]}
    return new_definition(
        {"type": "BPE", "vocab": dict(vocab), "merges": [list(pair) for pair in merges]},
        pre_tokenizer=byte_level if pattern == GPT2_PATTERN else own_pattern,
        decoder=byte_level,
    )
