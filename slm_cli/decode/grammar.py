"""Constrained decoding: grammars in llguidance's Lark dialect, as token masks for any vocabulary."""

import re
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from slm_cli.decode.json_schema import MAX_REGEX_CHARS, json_rule
from slm_cli.decode.request import Prompt
from slm_cli.decode.settings import Sampling
from slm_cli.errors import SlmError, UsageError
from slm_cli.text.stream import StreamDecoder
from slm_cli.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED_GRAMMARS = 16
_COMPILER_SECONDS = 5
_COMPILER_STACK_BYTES = 128 << 20  # for the deepest schema within the limits; only what is used takes memory
_CONTROL_MARK = b"\xff"  # llguidance's prefix for a token that is no text
_stack_size_lock = threading.Lock()


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the last few. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._lock = threading.Lock()
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def for_sampling(self, sampling: Sampling, prompt: Prompt) -> "GrammarMask":
        """The mask of the sampling's schema or regex."""
        if sampling.regex is None:
            return self.mask(f"start: {self.leading_space} value\nvalue: {json_rule(sampling.json_schema)}")
        terminal = _regex_terminal(sampling.regex)
        if StreamDecoder(self._tokenizer, [] if prompt.is_turn else prompt.ids).strips_space:
            # The match is of the text without its first space, which the model may or may not write.
            return self.mask(
                f'start: TEXT\nTEXT: " " MATCH | MATCH & ~/ (?s:.*)/\nMATCH: {terminal}', "regex"
            )
        return self.mask(f"start: {terminal}", "regex")

    @property
    def leading_space(self) -> str:
        """What opens a rule for JSON, so that a vocabulary whose words begin with a space can begin it."""
        return '" "?' if self._tokenizer.adds_space else ""

    def mask(self, lark: str, kind: str = "schema") -> "GrammarMask":
        """A fresh mask. An error calls the grammar its `kind`."""
        with self._lock:
            vocabulary = self._vocabulary
        if (matcher := self._compiled(lark, kind)) is None:
            raise UsageError(
                f"The {kind} takes more than {_COMPILER_SECONDS} seconds to compile. Simplify it."
            )
        return GrammarMask(matcher.deep_copy(), vocabulary)

    @cached_property
    def _vocabulary(self) -> "_Vocabulary":
        return _Vocabulary(self._tokenizer, self._vocab)

    def _compile(self, lark: str, kind: str) -> "LLMatcher | None":
        """None if it takes too long. That is cached too, since a compiler cannot be stopped."""
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._vocabulary
        if not vocabulary.has_alphabet:
            lark = f'%llguidance {{"no_forcing": true}}\n{lark}'
        limits = LLParserLimits(verbose_errors=False)
        matcher = _run_compiler(
            lambda: LLMatcher(vocabulary.for_llguidance, lark, log_level=0, limits=limits)
        )
        if matcher is None:
            return None
        if matcher.is_error():
            raise UsageError(
                f"Cannot use the {kind}: {_cause(matcher.get_error())}. Change or remove that part."
            )
        mask = GrammarMask(matcher, vocabulary)
        if not mask.is_complete():
            mask.allowed()  # refuses a grammar that nothing can begin, and builds the lexer for every copy
        return matcher


class GrammarMask:
    """A `TokenMask`: one request's place in a grammar."""

    def __init__(self, matcher: "LLMatcher", vocabulary: "_Vocabulary") -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._allowed: np.ndarray | None = None

    def allowed(self) -> np.ndarray:
        if self._allowed is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
            self._allowed = np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(bool)
            if not self._allowed.any():
                raise UsageError(
                    "The model's vocabulary has no token for what the schema or regex needs next. "
                    "Allow only text that the vocabulary can spell, spaces before words included."
                )
        return self._allowed

    def accept(self, token: int) -> None:
        self._allowed = None
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> Sequence[int]:
        if self._vocabulary.has_alphabet:
            tokens = self._matcher.compute_ff_tokens()
            return tokens if max(tokens, default=0) < self._vocabulary.size else ()
        allowed = np.flatnonzero(self.allowed())
        return allowed.tolist() if len(allowed) == 1 else ()

    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def may_end(self) -> bool:
        """Whether the tokens so far are a whole match."""
        return self._matcher.is_accepting()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise UsageError(
                f"Cannot follow the schema or regex: {_cause(self._matcher.get_error())}. Simplify it."
            )


class _Vocabulary:
    """A tokenizer in the form that llguidance takes.

    llguidance needs a token for each byte and an end token. Those that a vocabulary lacks get ids past its
    `size`, which no mask shows.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer, self.size = tokenizer, size
        ends = [token for token in tokenizer.stop_ids if token < size]
        texts = [tokenizer.token_bytes(token) for token in range(size)]
        for token in (*ends, tokenizer.unk_id):
            if token is not None and token < size:
                texts[token] = b""
        known = set(texts)
        self.has_alphabet = all(bytes([byte]) in known for byte in range(32, 127))
        """Whether forced text can be cut into tokens anywhere, which a list of words does not allow."""
        self.tokens = [text or b"%s<[%d]>" % (_CONTROL_MARK, token) for token, text in enumerate(texts)]
        self.tokens += [bytes([byte]) for byte in range(256) if bytes([byte]) not in known]
        self._byte_ids = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}
        if not ends:
            ends = [len(self.tokens)]
            self.tokens.append(_CONTROL_MARK + b"<end>")
        self.eos_token_id = ends[0]
        self.for_llguidance: LLTokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=ends)

    def __call__(self, data: bytes) -> list[int]:
        """Forced text as the model knows it, or byte by byte if the tokenizer would change it."""
        try:
            ids = self._tokenizer.encode(data.decode(), continued=True)
            if max(ids, default=0) < self.size and b"".join(self.tokens[token] for token in ids) == data:
                return ids
        except SlmError:
            pass
        return [self._byte_ids[byte] for byte in data]


def _run_compiler(compile: Callable[[], "LLMatcher"]) -> "LLMatcher | None":
    """On a thread with a deep stack. None if it takes too long, as the intersection of many patterns can."""
    result: list[LLMatcher] = []
    compiler = threading.Thread(target=lambda: result.append(compile()), name="slm-grammar", daemon=True)
    with _stack_size_lock:  # the size is one setting for the whole process
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            compiler.start()
        finally:
            threading.stack_size(usual)
    compiler.join(_COMPILER_SECONDS)
    return result[0] if result else None


def _regex_terminal(pattern: object) -> str:
    from llguidance import regex_to_lark

    if not isinstance(pattern, str) or not pattern:
        raise UsageError(f"A regex must be text, and cannot be empty, but it is {pattern!r:.60}.")
    if len(pattern) > MAX_REGEX_CHARS:
        raise UsageError(f"The regex has {len(pattern):,} characters, and the limit is {MAX_REGEX_CHARS:,}.")
    try:
        return f"/{regex_to_lark(pattern, 'd')}/"  # \d is 0-9, and not every script's digits
    except UnicodeError:
        raise UsageError("The regex is not valid Unicode. Give it as UTF-8.") from None


def _cause(error: str) -> str:
    """llguidance's message, without its places in a grammar that the user never saw."""
    lines = [line for line in error.splitlines() if line.startswith("error: ")] or error.splitlines()
    cause = re.sub(r"^(error: |at \d+\(\d+\): (failed to compile JSON schema: )?)", "", lines[0])
    if cause == "NoExtensionBias":
        return "no text can match it"
    if "coerce_one_of" in cause:
        return "the branches of a oneOf may overlap, which only anyOf allows"
    return cause[:300].rstrip(". ")
