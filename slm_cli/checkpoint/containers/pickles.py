"""Reading the pickle inside a `torch.save` file without importing or running what it names.

`torch.load` would take a second to import, copy the tensors, and refuse a file that holds any unknown class.
"""

import io
import math
import pickle
import pickletools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from slm_cli.checkpoint.containers.arrays import dtype_named

_MAX_BROADCAST_VALUES = 1 << 24
_STORAGE_DTYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.storage.UntypedStorage": "uint8",
}
_ALLOWED_BY_MODULE = {
    "torch": "Size device float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64 "
    "bool float8_e4m3fn float8_e5m2",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter _rebuild_parameter_with_state",
    "torch.torch_version": "TorchVersion",
    "numpy": "ndarray dtype",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "argparse": "Namespace",
    "pathlib": "Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath",
    "collections": "OrderedDict Counter defaultdict",
    "builtins": "set frozenset complex slice range bytes bytearray dict list tuple int float",
    "_codecs": "encode",
}
ALLOWED = {
    *_STORAGE_DTYPES,
    *(f"{module}.{name}" for module, names in _ALLOWED_BY_MODULE.items() for name in names.split()),
}
"""All that is ever imported for a pickle, and only to copy one .pt file to another."""

RENAMED_MODULES = {"__builtin__": "builtins", "numpy.core": "numpy._core", "pathlib._local": "pathlib"}
"""What other releases of Python and NumPy call a module in a pickle, and what we call it."""


class Inert(dict[Any, Any]):
    """Stands in for an object of any class. Its fields are readable as a dict's items."""

    name: ClassVar[str]
    args: list[Any]

    def __new__(cls, *args: Any, **named: Any) -> "Inert":
        self = super().__new__(cls)
        self.args = [*args, *named.values()]
        return self

    def __init__(self, *args: Any, **named: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple) and len(state) == 2 and state[0] is None:  # a class with __slots__
            state = state[1]
        if isinstance(state, dict):
            self.update(state.get("__dict__", state))  # pydantic keeps its fields one level down
        else:
            self.args.append(state)

    def extend(self, items: list[Any]) -> None:  # a subclass of list is filled through this
        self.args.extend(items)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _Dict(dict[Any, Any]):
    """An OrderedDict, whose attributes (a state dict's `_metadata`) are not entries."""

    def __setstate__(self, state: Any) -> None:
        pass


def _full_name(module: str, name: str) -> str:
    for old, new in RENAMED_MODULES.items():
        module = module.replace(old, new)
    return f"{module}.{name}"


def next_pickle(stream: io.BytesIO) -> bytes:
    """One whole pickle, checked so that no number in it can ask for more memory than its length allows."""
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count:
            raise ValueError("a pickle index is out of range")
    length = stream.tell() - start
    stream.seek(start)
    return stream.read(length)


class InertUnpickler(pickle.Unpickler):
    """Tensors become NumPy views of `storage(key, bytes)`; other objects become `Inert`."""

    def __init__(self, data: bytes, storage: Callable[[str, int], np.ndarray | None]) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        dotted = _full_name(module, name)
        if build := _BUILDERS.get(dotted):
            return lambda *args: build(*args)  # a fresh function, since a pickle can set attributes on it
        return type("Inert", (Inert,), {"name": dotted})

    def persistent_load(self, pid: Any) -> np.ndarray | None:
        _, kind, key, _device, count = pid[:5]
        if kind.name not in _STORAGE_DTYPES:
            raise NotImplementedError(kind.name)
        dtype = dtype_named(_STORAGE_DTYPES[kind.name])
        data = self._storage(key, int(count) * dtype.itemsize)
        return None if data is None else data.view(dtype)


def _tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: Any) -> Any:
    if storage is None:
        return None
    # After `requires_grad` and the hooks, _rebuild_tensor_v3 names a dtype, since its storage has none.
    named_dtype: Any = rest[2] if len(rest) > 2 and isinstance(rest[2], type) else None
    dtype = dtype_named(named_dtype.name.removeprefix("torch.")) if named_dtype else storage.dtype
    # NumPy checks the far end. A stride of 0 could still make a tiny storage claim any number of values.
    is_inflated = math.prod(shape) > max(storage.nbytes, _MAX_BROADCAST_VALUES)
    if dtype.hasobject or min((offset, *strides)) < 0 or is_inflated:
        raise ValueError("a tensor does not fit its storage")
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, storage.view(np.uint8), offset * dtype.itemsize, byte_strides)


def _scalar(dtype: Inert, data: Any) -> Any:
    code = dtype.args[0]
    return np.frombuffer(data, code)[0].item() if code[0] in "biuf" else data


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "collections.OrderedDict": _Dict,
    "numpy._core.multiarray.scalar": _scalar,
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),  # how protocol 2 spells bytes
}


def unsafe_entries(root: Any) -> Iterator[tuple[str, str]]:
    """Where a pickle names something outside the allow-list, and what it names."""
    stack, seen = [("", root)], set()
    while stack:
        where, value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        inert = isinstance(value, Inert) or (isinstance(value, type) and issubclass(value, Inert))
        if inert and value.name not in ALLOWED:
            yield where or "the top level", str(value.name)
        elif isinstance(value, dict):
            stack += [(where, item) for item in (*value, *getattr(value, "args", ()))]
            stack += [(f"{where[:200]}.{key}".removeprefix("."), item) for key, item in value.items()]
        elif isinstance(value, list | tuple | set | frozenset):
            stack += [(where, item) for item in value]
