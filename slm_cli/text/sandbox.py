"""Runs a chat template as transformers does, within limits on time and size.

A template is a program from whoever made the model. Jinja's sandbox keeps it from Python's internals, but not
from looping or allocating without end. So each loop and call checks the time, and each operation that can
make a value larger checks its size. The limits are kept for each rendering, so threads do not interfere.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property, lru_cache, wraps
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SOURCE_CHARS = 500_000
MAX_SECONDS = 2
"""Of processor time for one rendering, and one more for each million characters of the conversation."""
MAX_CHARS = 1_000_000
"""For any one value, and four more for each character of the conversation."""

_MAX_NUMBER_BITS = 4096
_SMALL_CHARS = 10_000  # text this short needs no check
_CLOCK_INTERVAL_S = 0.05
_DICT_ATTRIBUTES = frozenset(dir(dict))
_NEVER_GROW = {"trim", "length", "count", "default", "first", "last", "items"}  # the commonest filters
_PAD_TO_WIDTH = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_INSERT_REPEATEDLY = {"indent", "expandtabs", "wordwrap", "tojson", "translate", "urlize"}
_MAY_GROW = {"replace", "join", "sum", "format", "format_map", *_PAD_TO_WIDTH, *_INSERT_REPEATEDLY}


def render(source: str, variables: Mapping[str, Any]) -> str:
    """A template's failure may be any exception."""
    reset = _budget.set(_Budget(variables))
    try:
        template = _compile(source)
        context = Context(template.environment, {**template.globals, **variables}, None, template.blocks)
        return _concat(template.root_render_func(context))
    finally:
        _budget.reset(reset)


class _Budget:
    """What one rendering may spend."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        self._added_chars = 0
        self._processor_start: float | None = None
        self.next_check = time.monotonic() + _CLOCK_INTERVAL_S

    @cached_property
    def _input_chars(self) -> int:
        return _size(dict(self._variables), limit=float("inf"))

    @property
    def max_chars(self) -> int:
        return MAX_CHARS + 4 * self._input_chars

    def check_time(self) -> None:
        """Processor time ignores the machine's load, but its clock is slow to read, so it is read rarely."""
        self.next_check = time.monotonic() + _CLOCK_INTERVAL_S
        if self._processor_start is None:
            self._processor_start = time.thread_time()
        seconds = MAX_SECONDS + self._input_chars // 10**6
        if time.thread_time() - self._processor_start > seconds:
            raise TimeoutError(f"it runs for more than {seconds} seconds")

    def check_size(self, chars: int) -> None:
        if chars > MAX_CHARS and chars > self.max_chars:
            raise OverflowError(f"it builds a value of more than {self.max_chars:,} characters")

    def reserve(self, chars: int) -> None:
        """Before an operation that adds `chars`. They are summed, since `map` applies one many times."""
        self._added_chars += max(chars, 0)
        self.check_size(max(chars, self._added_chars // 16))


_budget: ContextVar[_Budget] = ContextVar("budget")


def _timed(value: Any = None) -> Any:
    budget = _budget.get()
    if time.monotonic() > budget.next_check:
        budget.check_time()
    return value


def _measured(value: Any) -> Any:
    if type(value) is str and len(value) < _SMALL_CHARS:
        return value
    budget = _budget.get()
    if _size(value, MAX_CHARS) > MAX_CHARS:
        budget.check_size(_size(value, budget.max_chars))
    return _timed(value)


def _size(value: Any, limit: float) -> int:
    """About how many characters `value` holds, however nested. Counting stops once past `limit`."""
    total, pending = 0, [value]
    while pending and total <= limit:
        item = pending.pop()
        total += 1
        if isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
    return total


def _concat(pieces: Iterable[str]) -> str:
    kept, chars = [], 0
    for piece in pieces:
        kept.append(piece)
        chars += len(piece)
        if chars > MAX_CHARS:
            _budget.get().check_size(chars)
    return "".join(kept)


def _added_chars(operation: str, value: Any, arguments: list[Any]) -> int:
    """An upper bound on what a filter or a string's method adds to `value`."""
    largest = max(
        (item if isinstance(item, int) else _size(item, MAX_CHARS) for item in arguments), default=0
    )
    if operation in _PAD_TO_WIDTH:
        return largest
    if operation == "replace":
        return str(value).count(str(arguments[0])) * largest if arguments else 0
    if operation == "join":
        return len(value) * largest if hasattr(value, "__len__") else 0
    if operation == "sum":  # adding lists copies the total so far each time
        return len(value) ** 2 if any(isinstance(item, list | tuple) for item in arguments) else 0
    if operation in ("format", "format_map"):  # a field's width is in the format or among the arguments
        widths = sum(int(digits[:12]) for digits in re.findall(r"(?<=[%:<>^=.+-])\d+", str(value)))
        return widths + len(re.findall("[%{]", str(value))) * largest
    places = str(value).count("\n") + 1 if operation == "indent" else _size(value, MAX_CHARS)
    return places * largest if largest > 8 else 0  # a usual indent is measured afterwards


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes some filters its own state first

    @wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        value = list(args[at]) if isinstance(args[at], Iterator) else args[at]
        if arguments := [*args[at + 1 :], *kwargs.values()]:
            _budget.get().reserve(_added_chars(name, value, arguments))
        return function(*args[:at], value, *args[at + 1 :], **kwargs)

    return bounded


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])
    concat = staticmethod(_concat)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # message.role, without two exceptions
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def call_filter(self, *args: Any, **kwargs: Any) -> Any:
        """`map` applies its filter through this."""
        return _measured(_timed(super().call_filter(*args, **kwargs)))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            total = left + right
            return total if type(total) is str and len(total) < _SMALL_CHARS else _measured(total)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_NUMBER_BITS:
                raise OverflowError("it computes a number that is too large")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(repeated, str | bytes | list | tuple):
                _budget.get().reserve(count * _size(repeated, MAX_CHARS))
        elif operator == "%" and isinstance(left, str):
            _budget.get().reserve(
                _added_chars("format", left, list(right) if type(right) is tuple else [right])
            )
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if (name := getattr(method, "__name__", None)) in _MAY_GROW and hasattr(method, "__self__"):
            args = tuple(list(item) if isinstance(item, Iterator) else item for item in args)
            value, arguments = method.__self__, [*args, *kwargs.values()]
            if name == "join" and args:  # the method takes the separator first, and the filter last
                value, arguments = args[0], [value]
            _budget.get().reserve(_added_chars(name, value, arguments))
        return _measured(super().call(context, _timed(function), *args, **kwargs))


class _AddChecks(NodeTransformer):
    """Puts the checks into a template's syntax tree, as filters."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_apply("_timed", nodes.Name("add_generation_prompt", "load"))))
            node.test = node.test and _apply("_timed", node.test)
        elif isinstance(node, nodes.Concat):
            return _apply("join", _apply("_measured", nodes.List(node.nodes)))
        elif _can_grow(node):
            return _apply("_measured", node)
        return node


def _can_grow(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Filter):
        return node.name not in _NEVER_GROW
    if isinstance(node, nodes.Tuple):
        return node.ctx == "load"
    return isinstance(node, nodes.List | nodes.Dict)


def _apply(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    if len(source) > MAX_SOURCE_CHARS:
        raise OverflowError(f"it is longer than {MAX_SOURCE_CHARS:,} characters")
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters.update(tojson=_tojson, _timed=_timed, _measured=_measured)
    for name in _MAY_GROW & sandbox.filters.keys():
        sandbox.filters[name] = _bounded_filter(name, sandbox.filters[name])
    del sandbox.globals["lipsum"]  # which writes any amount of text
    sandbox.globals["raise_exception"] = _raise_exception

    # {% generation %} only tells transformers where replies are.
    source = re.sub(r"(\{%[-+]?\s*)generation(?=\s*[-+]?%\})", r"\1if true", source)
    source = re.sub(r"(\{%[-+]?\s*end)generation", r"\1if", source)
    tree = _AddChecks().visit(sandbox.parse(source)).set_lineno(1).set_environment(sandbox)
    template = sandbox.from_string(tree)
    template.globals = dict(template.globals)  # a ChainMap is slow to copy for each rendering
    return template


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """As in transformers. Jinja's own sorts keys and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
