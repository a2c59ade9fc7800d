"""Checks settings against a dataclass's annotations, whether they come from TOML, JSON or `--set`.

msgspec does the checking. This module adds the ways in which people type values, and the messages.
It imports msgspec only on use, so that `--help` can import a dataclass that is annotated with its types.
"""

import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from slm_cli.errors import SlmError, suggest
from slm_cli.numbers import parse_count

_MAX_COUNT = 10**18
_WORD = re.compile(r"""[^\s,"'\[\]]+""")


class ConfigError(SlmError, ValueError):
    """A setting is unknown, has a wrong value, or contradicts another."""


@dataclass(frozen=True)
class Range:
    """The finite values that a number may take, as in `Annotated[float, Range(0, 1)]`."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __str__(self) -> str:
        low = f"{'above' if self.open_low else 'of at least'} {self.low:,}"
        high = f"{'below' if self.open_high else 'at most'} {self.high:,}"
        return low if self.high >= _MAX_COUNT else f"{low} and {high}"


Count = Annotated[int, Range(1, _MAX_COUNT)]
Natural = Annotated[int, Range(0, _MAX_COUNT)]
Positive = Annotated[float, Range(0, open_low=True)]
Fraction = Annotated[float, Range(0, 1)]
ProperFraction = Annotated[float, Range(0, 1, open_high=True)]


def parse_section(schema: type, section: str, values: Mapping[str, object]) -> dict[str, Any]:
    """Some of `schema`'s fields, each checked and converted to its type."""
    kinds = {field.name: field.type for field in fields(schema)}
    for key in values:
        if key not in kinds:
            raise ConfigError(f"Unknown setting {section}.{key}. {suggest(key, kinds)}")
    return {key: parse_value(f"{section}.{key}", kinds[key], value) for key, value in values.items()}


def parse_value(name: str, kind: Any, value: object) -> Any:
    """`value` as the type `kind`. The error calls it `name`."""
    import msgspec

    for alternative in _alternatives(kind):
        with suppress(ValueError, OverflowError, msgspec.ValidationError):
            # Lax conversion reads "true" as a bool and "0.5" as a number, but would read "null" as None.
            strict = alternative is NoneType
            return msgspec.convert(_respell(alternative, value), _msgspec_type(alternative), strict=strict)
    raise ConfigError(f"{name} must be {_describe(kind)}, not {value!r}.")


def short_value(value: object) -> str:
    """For a table: as `--set` takes it, but with fractions rounded."""
    if isinstance(value, list | tuple):
        return ",".join(map(short_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.3g}"
    return str(value)


def _respell(kind: Any, value: object) -> object:
    """Rewrite spellings that people type and msgspec does not know: 2k, .5, AdamW, and a list as "a, b"."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _respell(args[0], value)
    if origin is tuple:
        items = _WORD.findall(value) if isinstance(value, str) else value
        return [_respell(args[0], item) for item in items] if isinstance(items, list | tuple) else value
    if kind is int:
        return parse_count(value)
    if kind is float:
        return float(str(value))
    if origin is Literal or kind is bool:
        return str(value).strip().lower()
    return value


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


@cache
def _msgspec_type(kind: Any) -> Any:
    """`kind` with each `Range` as the constraint that msgspec reads."""
    import msgspec

    origin, args = get_origin(kind), get_args(kind)
    if origin is tuple:
        return tuple[_msgspec_type(args[0]), ...]  # type: ignore[misc]
    if origin is not Annotated:
        return kind
    number, allowed = args
    largest = _MAX_COUNT if number is int else sys.float_info.max
    bounds = {
        "gt" if allowed.open_low else "ge": allowed.low,
        "lt" if allowed.open_high else "le": min(allowed.high, largest),
    }
    return Annotated[number, msgspec.Meta(**bounds)]


def _describe(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(_describe(member) for member in args if member is not NoneType)
    if origin is Annotated:
        return f"{_describe(args[0])} {args[1]}"
    if origin is Literal:
        return " or ".join(f'"{choice}"' for choice in args)
    if origin is tuple:
        return "a list of words" if args[0] is str else f"a list, each item {_describe(args[0])}"
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    return names.get(kind, str(kind))
