"""Notices edits to the torch model, so that nobody is given the numbers of a model that they have changed.

The kernels, the KV cache and `cpu_ops` each restate some of the model's arithmetic. `fingerprint.json`
holds a digest of every definition in the model's source as it was when they were last tested against it.
Digests are taken of the syntax tree, so comments, docstrings, layout and line endings do not count.
Nothing here imports torch.

To renew the file, once the tests show that they all agree again: python -m slm_cli.model.fingerprint
"""

import ast
import json
import logging
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

_FOLDER = Path(__file__).parent
_MODULES = ("layers", "transformer", "cpu_ops")
_CHECKED = _FOLDER / "fingerprint.json"

# For each imported module of the model: every name in it or in its classes, with its value and its code.
_as_imported: dict[str, list[tuple[str, Mapping[str, object], str, object, object]]] = {}


def model_edits() -> set[str]:
    """The definitions that were edited, added or monkeypatched, by names such as "layers.Attention"."""
    return _outside_cpu_ops(_source_edits() | _monkeypatches())


def changed_definitions() -> set[str]:
    """The edits without the additions, which can take effect only through a definition that was changed."""
    return _outside_cpu_ops(_monkeypatches() | (_source_edits() & _checked()["definitions"].keys()))


def cpu_ops_edited() -> bool:
    """Only training on a CPU would run such an edit, so the result could not be evaluated. It is not run."""
    edits = _source_edits() | _monkeypatches()
    if edited := edits != _outside_cpu_ops(edits):
        _warn_of_cpu_ops()
    return edited


def watch(module_name: str) -> None:
    """Record what a module of the model defines, so that monkeypatches show. Called as its import ends."""
    module, prefix = vars(sys.modules[module_name]), module_name.rpartition(".")[2]
    places: list[tuple[str, Mapping[str, object], str]] = []
    for name, value in module.items():
        if not name.startswith("__"):
            places.append((f"{prefix}.{name}", module, name))
        if isinstance(value, type) and value.__module__ == module_name:
            places += [(f"{prefix}.{name}", vars(value), member) for member in (*vars(value), "__call__")]
    _as_imported[module_name] = [
        (label, owner, name, owner.get(name), _code(owner.get(name))) for label, owner, name in places
    ]


def digests(source: str, module: str) -> dict[str, str]:
    """A digest for each top-level name. Statements that bind no name count under the module's own."""
    definitions: defaultdict[str, list[object]] = defaultdict(list, {module: []})
    for statement in filter(_has_effect, ast.parse(source).body):
        for name, definition in _bindings(statement):
            definitions[f"{module}.{name}" if name else module].append(_canonical(definition))
    return {name: _digest(parts) for name, parts in definitions.items()}


def _outside_cpu_ops(names: set[str]) -> set[str]:
    return {name for name in names if not name.startswith("cpu_ops")}


@cache
def _warn_of_cpu_ops() -> None:
    logging.getLogger(__name__).warning(
        "model/cpu_ops.py has been edited, so it is not used. To change the model, edit model/layers.py."
    )


def _bindings(statement: ast.stmt) -> Iterator[tuple[str, object]]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            yield name, statement
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases) if aliases[0].name != "*":
            for alias in aliases:
                yield alias.asname or alias.name, [getattr(statement, "module", None), alias.name]
        case _:
            yield "", statement


def _canonical(node: object) -> object:
    """The tree as nested lists. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _canonical(value)) for name, value in ast.iter_fields(node)]
        return [type(node).__name__, *(field for field in fields if field[1] not in (None, []))]
    if isinstance(node, list):
        return [_canonical(item) for item in node if _has_effect(item)]
    return node


def _has_effect(node: object) -> bool:
    """False for a docstring."""
    return not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _sources() -> dict[str, str]:
    return {module: (_FOLDER / f"{module}.py").read_text("utf-8-sig") for module in _MODULES}


def _definitions() -> dict[str, str]:
    return {
        name: digest for module, text in _sources().items() for name, digest in digests(text, module).items()
    }


def _digest(value: object) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


@cache
def _checked() -> dict[str, Any]:
    return json.loads(_CHECKED.read_bytes())


@cache
def _source_edits() -> set[str]:
    if _digest(_sources()) == _checked()["text"]:  # the usual case, which spares start-up the parsing
        return set()
    return {name for name, _ in _definitions().items() ^ _checked()["definitions"].items()}


def _monkeypatches() -> set[str]:
    patched = {
        label
        for places in _as_imported.values()
        for label, owner, name, value, code in places
        if owner.get(name) is not value or (code is not None and _code(value) is not code)
    }
    if functional := sys.modules.get("torch.nn.functional"):
        for name in _checked()["functional"]:  # those that the model calls
            if not _is_torchs_own(getattr(functional, name), name):
                patched.add(f"F.{name}")
    return patched


def _code(value: object) -> object:
    return getattr(value, "__code__", None)


def _is_torchs_own(function: object, name: str) -> bool:
    """A wrapper can copy a function's name and module, but not its globals."""
    if isinstance(function, FunctionType):
        return function.__globals__["__name__"] == "torch.nn.functional" and function.__name__ == name
    return type(function) is type(len) and getattr(function, "__name__", None) == name


if __name__ == "__main__":
    functional = sorted(set(re.findall(r"\bF\.(\w+)", "".join(_sources().values()))))
    record = {"text": _digest(_sources()), "definitions": _definitions(), "functional": functional}
    _CHECKED.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
