"""Flatten a value into plain leaves that can be sent to another process and compared there.

Each leaf is filed under the Python expression that reads it, such as `result[0].weight`. This module runs
beside the code under test, and imports neither torch nor NumPy unless that code already has.
"""

import hashlib
import inspect
import re
import reprlib
import sys
import tempfile
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

MAX_LEAVES = 5000
MAX_NUMBERS = 2**16  # a larger array is known by its digest alone
MAX_FILE_BYTES = 2**24
MAX_TEXT = 2000  # a longer text ends in its digest
_EXACT = (int, complex, str, bytes, bytearray, range, slice, Enum, type(None))
_MODULE_STORES = ("_parameters", "_buffers", "_modules")


class Leaf(NamedTuple):
    """One part of a value. A container is a leaf too, whose text is its length."""

    form: Literal["exact", "container", "array", "opaque"]
    type: str
    text: str = ""  # the repr, or an array's digest
    dtype: str = ""
    shape: tuple[int, ...] = ()
    numbers: bytes | None = None  # an array's elements as float64, unless there are too many


Leaves = dict[str, Leaf]


def is_tensor(value: object) -> bool:
    """Whether it is a torch tensor. Like the tests below, this imports nothing."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_ndarray(value: object) -> bool:
    """Whether it is a NumPy array or scalar."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def is_torch_module(value: object) -> bool:
    """Whether it is a `torch.nn.Module`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_mock(value: object) -> bool:
    """Whether it is a mock of `unittest.mock`, whatever class its spec claims."""
    mock = sys.modules.get("unittest.mock")
    return mock is not None and issubclass(type(value), mock.NonCallableMock)


def is_table(value: object) -> bool:
    """Whether it is a pandas DataFrame or Series."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations are not evaluated, as they may name what is imported only for a type checker."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return inspect.signature(function)


def dtype_name(value: Any) -> str:
    """An array's or tensor's dtype without its library, such as `float32`."""
    return str(value.dtype).removeprefix("torch.")


def without_private_paths(text: str) -> str:
    """Replace the run's own folders, whose names differ from run to run, by `...`."""
    private = str(Path(tempfile.gettempdir()).parent)
    if len(private) < 2 or private not in text:
        return text
    return re.sub(re.escape(private) + r"(/tmp/tmp\w{8})?", "...", text)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _exact(value: object, text: str) -> Leaf:
    text = without_private_paths(text)
    if len(text) > MAX_TEXT:
        text = f"{text[:MAX_TEXT]}... {_digest(text.encode(errors='replace'))}"
    return Leaf("exact", type(value).__name__, text)


def _array(value: Any) -> Leaf:
    kind, dtype, shape = type(value).__name__, dtype_name(value), tuple(value.shape)
    if is_tensor(value):
        if value.is_meta:
            return Leaf("array", kind, "", dtype, shape)
        value = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
        value = (value.double() if value.is_floating_point() else value).numpy()
    value = sys.modules["numpy"].asarray(value)
    parts = value.astype("complex128").ravel().view("float64") if value.dtype.kind == "c" else value
    numbers = parts.astype("float64").tobytes() if value.size <= MAX_NUMBERS else None
    exact = numbers is not None and value.dtype.kind in "fc"
    return Leaf(
        "array", kind, _digest(numbers if numbers and exact else value.tobytes()), dtype, shape, numbers
    )


def _attributes(value: object) -> dict[str, Any]:
    """An object's state. For a torch module that is its parameters, buffers, children and own attributes."""
    found = dict(getattr(value, "__dict__", {}))
    for owner in type(value).__mro__:
        slots = vars(owner).get("__slots__", ())
        names = [slots] if isinstance(slots, str) else slots
        found |= {name: getattr(value, name) for name in names if name[:2] != "__" and hasattr(value, name)}
    if is_torch_module(value):
        stored = {name: part for store in _MODULE_STORES for name, part in found.pop(store, {}).items()}
        found = {name: part for name, part in found.items() if "hook" not in name} | stored
    return found


def _attribute_path(path: str, name: str) -> str:
    if name.isdigit():  # a layer of a Sequential
        return f"{path}[{name}]"
    return f"{path}.{name}" if name.isidentifier() else f"getattr({path}, {name!r})"


class Observation:
    """The leaves of some named values: `Observation({"x": [1.5]}).leaves` has the keys `x` and `x[0]`."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self.leaves: Leaves = {}
        self.tensors: dict[str, Any] = {}  # the live tensors among them, for gradients
        self._open: set[int] = set()
        for name, value in values.items():
            self._add(name, value)

    @property
    def whole(self) -> bool:
        """Whether every part could be looked into."""
        return all(leaf.form != "opaque" for leaf in self.leaves.values())

    def digest(self) -> str:
        """Equal for equal values, in any process."""
        return _digest(
            repr([(path, leaf[:5]) for path, leaf in self.leaves.items()]).encode(errors="replace")
        )

    def _add(self, path: str, value: object) -> None:
        if len(self.leaves) >= MAX_LEAVES:
            self.leaves["..."] = Leaf("opaque", "")
        elif id(value) not in self._open:
            self._open.add(id(value))
            try:
                for inner_path, part in self._parts(path, value):
                    self._add(inner_path, part)
            except Exception:  # the object's own hooks may raise anything
                self.leaves[path] = Leaf("opaque", type(value).__name__)
            self._open.remove(id(value))

    def _parts(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        """File the value's own leaf, and yield what it holds."""
        leaves, kind = self.leaves, type(value).__name__
        if is_mock(value):  # first, since one with a spec passes for anything
            leaves[path] = Leaf("container", "Mock")
            yield f"list(map(tuple, {path}.mock_calls))", list(map(tuple, value.mock_calls))
        elif isinstance(value, PurePath) or (isinstance(value, str) and _is_temporary(value)):
            leaves[path] = _exact(value, repr(str(value)))
            yield from self._files(path if isinstance(value, Path) else f"Path({path})", Path(value))
        elif is_tensor(value):
            leaves[path], self.tensors[path] = _array(value), value
            if not value.is_cpu:
                yield f"{path}.device.type", value.device.type
            if value.is_floating_point():
                yield f"{path}.requires_grad", value.requires_grad
            if value.is_leaf and value.requires_grad:
                yield f"{path}.grad", value.grad
        elif is_ndarray(value) and value.dtype.kind in "biufc":
            leaves[path] = _array(value)
        elif is_ndarray(value):
            leaves[path] = Leaf("container", kind, str(value.shape))
            yield f"{path}.tolist()", value.tolist()
        elif is_table(value):
            leaves[path] = Leaf("container", kind, str(value.shape))
            yield f"{path}.index.tolist()", value.index.tolist()
            if value.ndim == 1:
                yield f"{path}.to_numpy()", value.to_numpy()
            else:
                yield from ((f"{path}[{name!r}].to_numpy()", value[name].to_numpy()) for name in value)
        elif isinstance(value, float):
            leaves[path] = Leaf("array", kind, repr(value), "float64", (), array("d", [value]).tobytes())
        elif isinstance(value, _EXACT):
            leaves[path] = _exact(value, repr(value))
        elif isinstance(value, Mapping):
            leaves[path] = Leaf("container", kind, str(len(value)))
            for position, (key, part) in enumerate(value.items()):
                if isinstance(key, int | str | bytes | None) and not isinstance(key, Enum):
                    yield f"{path}[{without_private_paths(repr(key))}]", part
                else:
                    yield f"list({path}.items())[{position}]", (key, part)
        elif isinstance(value, set | frozenset):
            items = [Observation({"": item}) for item in value]
            whole = all(item.whole for item in items)
            text = f"{brief(value)} {_digest(repr(sorted(item.digest() for item in items)).encode())}"
            leaves[path] = Leaf("exact", kind, text) if whole else Leaf("opaque", kind)
        elif isinstance(value, list | tuple | deque):
            leaves[path] = Leaf("container", kind, str(len(value)))
            yield from ((f"{path}[{position}]", part) for position, part in enumerate(value))
        elif isinstance(value, type | ModuleType | BuiltinFunctionType):
            leaves[path] = _exact(value, value.__name__)
        elif isinstance(value, FunctionType | MethodType | Iterator):
            leaves[path] = Leaf("opaque", kind)
        elif isinstance(value, BaseException):
            leaves[path] = _exact(value, repr(value))
        elif hasattr(value, "__dict__") or _attributes(value):
            leaves[path] = Leaf("container", kind)
            yield from ((_attribute_path(path, name), part) for name, part in _attributes(value).items())
        else:
            leaves[path] = Leaf("opaque", kind) if " at 0x" in repr(value) else _exact(value, repr(value))

    def _files(self, path: str, place: Path) -> Iterator[tuple[str, object]]:
        """A function that is handed a temporary path is likely to leave its result there."""
        if not _is_temporary(str(place)):
            self.leaves[f"{path}.read_bytes()"] = Leaf("opaque", "bytes")
            return
        for file in [place, *sorted(place.rglob("*"))]:
            if file.is_file():
                name = path if file == place else f"({path} / {file.relative_to(place).as_posix()!r})"
                with file.open("rb") as opened:
                    yield f"{name}.read_bytes()", opened.read(MAX_FILE_BYTES)


def _is_temporary(path: str) -> bool:
    return path.startswith(tempfile.gettempdir() + "/")


def gradient_weights(output: Any) -> Any:
    """Unequal weights for the elements of an output. Equal ones would hide the gradient of a softmax."""
    weights = sys.modules["torch"].linspace(1, 2, output.numel(), dtype=output.dtype, device=output.device)
    return weights.reshape(output.shape)


def gradients(
    outputs: Mapping[str, Any], inputs: Mapping[str, Any], most: int = 4
) -> dict[tuple[str, str], Leaf]:
    """The gradient of each of the first `most` outputs with respect to each input, by their two paths.

    The graph is kept and no `.grad` is set, so the caller's own backward pass is not disturbed. A gradient
    that does not flow counts as zero.
    """
    inputs = {path: tensor for path, tensor in inputs.items() if tensor.requires_grad}
    floating = [(path, tensor) for path, tensor in outputs.items() if tensor.is_floating_point()]
    if not inputs:
        return {}
    torch, found = sys.modules["torch"], {}
    for output_path, output in floating[:most]:
        flows = [None] * len(inputs)
        try:
            if output.requires_grad:
                with torch.enable_grad():
                    total = (output * gradient_weights(output)).sum()
                flows = torch.autograd.grad(total, [*inputs.values()], retain_graph=True, allow_unused=True)
            for (path, tensor), flow in zip(inputs.items(), flows, strict=True):
                found[output_path, path] = _array(torch.zeros_like(tensor) if flow is None else flow)
        except Exception as error:
            failure = Leaf("exact", "error", f"a backward pass that raises {type(error).__name__}")
            found |= {(output_path, path): failure for path in inputs}
    return found


class _Brief(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        if (is_tensor(x) or is_ndarray(x)) and x.shape:
            return f"{dtype_name(x)}{list(x.shape)}"
        if is_tensor(x) or is_ndarray(x):
            return f"{x.item():.6g}"
        plain = isinstance(x, (*_EXACT, float))
        return super().repr_instance(x, level) if plain else f"<{type(x).__name__}>"


def brief(value: object) -> str:
    """A few words for a value. An array is given by its dtype and shape."""
    try:
        return _Brief().repr(without_private_paths(value) if isinstance(value, str) else value)[:120]
    except Exception:
        return f"<{type(value).__name__}>"
