"""Checks settings against a dataclass's annotations, whether they come from TOML, JSON or `--set`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from slm_cli.errors import SlmError, suggest
from slm_cli.numbers import parse_count


class ConfigError(SlmError, ValueError):
    """A setting is unknown, has a wrong value, or contradicts another."""


@dataclass(frozen=True)
class Range:
    """The finite values that a number may take."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __contains__(self, number: float) -> bool:
        above = number > self.low if self.open_low else number >= self.low
        below = number < self.high if self.open_high else number <= self.high
        return above and below and number != math.inf

    def __str__(self) -> str:
        low = f"{'above' if self.open_low else 'of at least'} {self.low:,}"
        high = f" and {'below' if self.open_high else 'at most'} {self.high:,}"
        return low if self.high == math.inf else low + high


Count = Annotated[int, Range(1, 10**18)]
Natural = Annotated[int, Range(0, 10**18)]
Positive = Annotated[float, Range(0, open_low=True)]
Fraction = Annotated[float, Range(0, 1)]
ProperFraction = Annotated[float, Range(0, 1, open_high=True)]


def parse_section(schema: type, section: str, values: Mapping[str, object]) -> dict[str, Any]:
    """Some of `schema`'s fields, each checked and converted to its type."""
    kinds = {field.name: field.type for field in fields(schema)}
    parsed = {}
    for key, value in values.items():
        if key not in kinds:
            raise ConfigError(f"Unknown setting {section}.{key}. {suggest(key, kinds)}")
        try:
            parsed[key] = _parse(kinds[key], value)
        except (ValueError, OverflowError):
            raise ConfigError(f"{section}.{key} must be {_describe(kinds[key])}, not {value!r}.") from None
    return parsed


def _parse(kind: Any, value: object) -> Any:
    origin, args, text = get_origin(kind), get_args(kind), str(value).strip().lower()
    if origin in (Union, UnionType):
        for member in args:
            try:
                return _parse(member, value)
            except ValueError:
                continue
    elif origin is Annotated:
        if (number := _parse(args[0], value)) in args[1]:
            return number
    elif origin is Literal:
        if text in args:
            return text
    elif origin is tuple:  # words: a TOML list, or "a b c" or "[a, b, c]" from the command line
        words = re.findall(r"""[^\s,"'\[\]]+""", value) if isinstance(value, str) else value
        if isinstance(words, list | tuple) and all(isinstance(word, str) for word in words):
            return tuple(words)
    elif kind is bool:
        if text in ("true", "false"):
            return text == "true"
    elif kind is int:
        return parse_count(value)
    elif kind is float:
        return float(text)
    elif isinstance(value, kind):
        return value
    raise ValueError


def _describe(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(_describe(member) for member in args if member is not NoneType)
    if origin is Annotated:
        return f"{_describe(args[0])} {args[1]}".removesuffix(f" and at most {10**18:,}")
    if origin is Literal:
        return " or ".join(f'"{choice}"' for choice in args)
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    return names.get(kind, "a list of words")
