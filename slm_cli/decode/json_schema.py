"""A user's JSON schema as a rule of llguidance's Lark dialect."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from slm_cli.errors import UsageError

MAX_SCHEMA_CHARS = 500_000
MAX_SCHEMA_PARTS = 5_000
"""Properties and subschemas. llguidance recurses on each, and a stack overflow would end the process."""
MAX_REGEX_CHARS = 10_000
"""Of a regex, or of all the patterns in a schema."""

# Compact, spaced and indented JSON all pass, so a model writes as it was trained. But each gap is one of
# these, since a small model that may write white space without end often does.
_GAP = r" |\n[ \t]{0,32}"

_HOLD_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems")
_HOLD_LISTS = ("prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_OBJECTS = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS = {
    *("type", "enum", "const", "$ref", "required", "properties", "patternProperties", "pattern", "format"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "multipleOf", "not", "if"),
    *("exclusiveMinimum", "exclusiveMaximum", "minProperties", "maxProperties", "uniqueItems"),
    *_HOLD_ONE_SCHEMA,
    *_HOLD_LISTS,
}
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "x-guidance"}
_NO_OPS: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
_LOOK_AROUND = re.compile(r"\(\?<?[=!]|\\[bB]")
_MAX_EXACT = 2**53 - 1  # llguidance holds numbers as doubles
_MAX_PATTERN_PROPERTIES = 32  # of one object; llguidance compares them in pairs
_ADD_PROPERTIES = ("additionalProperties", "patternProperties", "minProperties")


def json_rule(schema: object, *, is_strict: bool = True) -> str:
    """Unless `is_strict`, keywords that a grammar cannot enforce are passed over instead of refused."""
    if not isinstance(schema, Mapping):
        raise UsageError(
            f'A JSON schema must be an object, such as {{"type": "object"}}, not {schema!r:.60}.'
        )
    try:
        text = json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The schema is not JSON ({error}).") from None
    if len(text) > MAX_SCHEMA_CHARS:
        raise UsageError(f"The schema has {len(text):,} characters, and the limit is {MAX_SCHEMA_CHARS:,}.")
    copy = json.loads(text)
    if copy.keys() - _ANNOTATIONS and copy.keys().isdisjoint(_KEYWORDS):
        raise UsageError(
            f"The schema has only the keys {', '.join(copy)[:200]}, and so would allow any JSON. Give the "
            'schema itself, as in {"type": "object", "properties": {"age": {"type": "integer"}}}.'
        )
    parts = list(_subschemas(copy))
    _check_size(parts)
    for part in parts:
        _adapt(part, is_strict)
    _close_objects(parts)
    options = copy.get("x-guidance", {})
    if not isinstance(options, dict):
        raise UsageError('The schema\'s "x-guidance" must be an object.')
    layout = {} if "whitespace_flexible" in options else {"whitespace_pattern": _GAP}
    copy["x-guidance"] = layout | options | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(copy)}"


def _check_size(parts: list[dict[str, Any]]) -> None:
    count, patterns = 0, set[str]()
    for part in parts:
        names = {str(name) for key in ("properties", "required") for name in _members(part.get(key))}
        others = [_members(part.get(key)) for key in (*_HOLD_LISTS, "$defs", "definitions")]
        count += len(names) + sum(map(len, others)) + len(part.keys() & _HOLD_ONE_SCHEMA)
        if len(_members(part.get("patternProperties"))) > _MAX_PATTERN_PROPERTIES:
            raise UsageError(f"An object may have at most {_MAX_PATTERN_PROPERTIES} patternProperties.")
        patterns |= {str(part.get("pattern", "")), *map(str, _members(part.get("patternProperties")))}
    if sum(map(len, patterns)) > MAX_REGEX_CHARS:
        raise UsageError(
            f"The schema's patterns have more than {MAX_REGEX_CHARS:,} characters. Shorten them."
        )
    if max(count, len(parts)) > MAX_SCHEMA_PARTS:
        raise UsageError(
            f"The schema has more than {MAX_SCHEMA_PARTS:,} properties and subschemas. Make it smaller."
        )


def _adapt(part: dict[str, Any], is_strict: bool) -> None:
    """Remove keywords that llguidance refuses although they ask for nothing, and keep numbers exact."""
    for key, values in _NO_OPS.items():
        if key in part and part[key] in values:
            del part[key]
    if not is_strict and _LOOK_AROUND.search(str(part.get("pattern", ""))):
        del part["pattern"]
    for key, sign in (("maximum", 1), ("exclusiveMaximum", 1), ("minimum", -1), ("exclusiveMinimum", -1)):
        if (
            isinstance(part.get(key), int | float) and sign * part[key] > _MAX_EXACT
        ):  # as for a 64-bit integer
            part[key] = sign * _MAX_EXACT

    def check(digits: str) -> None:
        if abs(int(digits)) > _MAX_EXACT:
            raise UsageError(
                f"The schema's number {digits[:40]} is too large to match exactly. Make it a string."
            )

    keys = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    if values := tuple(part[key] for key in keys if key in part):
        json.loads(json.dumps(values), parse_int=check)


def _members(value: object) -> Collection[Any]:
    return value if isinstance(value, list | dict) else ()


def _close_objects(parts: list[dict[str, Any]]) -> None:
    """Allow only the properties that an object lists, unless it speaks of others.

    JSON Schema allows any others by default, and a small model goes on inventing them. Where schemas are
    intersected, one's properties are another's extras, so such a document is left as it is.
    """
    if any(map(_intersects, parts)):
        return
    for part in parts:
        properties, required = part.get("properties"), part.get("required", [])
        if properties and isinstance(properties, dict) and isinstance(required, list):
            lists_all = all(isinstance(name, str) and name in properties for name in required)
            if lists_all and part.keys().isdisjoint(_ADD_PROPERTIES):
                part["additionalProperties"] = False


def _intersects(part: dict[str, Any]) -> bool:
    has_branches = not part.keys().isdisjoint(("$ref", "anyOf", "oneOf", "enum", "const"))
    has_own = not part.keys().isdisjoint(("properties", "required", "minProperties", "items"))
    parts = part.get("allOf")
    is_wrapper = isinstance(parts, list) and len(parts) == 1  # as pydantic 1 writes a described $ref
    may_overlap = "oneOf" in part and "discriminator" not in part  # closing would hide that both match
    return may_overlap or ("allOf" in part and not is_wrapper) or (has_own and (has_branches or is_wrapper))


def _subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += [part[key] for key in (*_HOLD_ONE_SCHEMA, *_HOLD_LISTS) if key in part]
            pending += [list(part[key].values()) for key in _HOLD_OBJECTS if isinstance(part.get(key), dict)]
