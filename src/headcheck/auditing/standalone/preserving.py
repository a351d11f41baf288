"""Put back all that the user's code can reach in memory, through its globals, closures and attributes."""

import collections
import contextlib
import copy
import functools
import gc
import inspect
import io
import random
import sqlite3
import sys
import tempfile
import types
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

# Packages whose objects are plain state. Those of other libraries may belong to a thread or a connection.
STATE_PACKAGES = (
    *("builtins", "collections", "functools", "types", "argparse", "csv", "tqdm", "torch", "transformers"),
    *("accelerate", "peft", "trl", "sentence_transformers", "lightning", "pytorch_lightning"),
)
# Packages that keep a record of a run outside the process. A mock stands in for whatever comes from one.
TRACKER_PACKAGES = (
    *("wandb", "mlflow", "comet_ml", "neptune", "swanlab", "trackio", "clearml", "aim", "dvclive"),
    *("tensorboard", "tensorboardX"),
)
SCALARS = frozenset({str, int, float, bool, types.NoneType})
MAX_ITEMS = 1000  # a longer container is data: it is put back, but its items are not followed
MAX_ARRAY = 2**20  # elements


def package_of(value: Any) -> str:
    """The top-level package of a module, a class, a function or an object's class."""
    if issubclass(type(value), types.ModuleType):
        return str(value.__name__).partition(".")[0]
    owner = value if issubclass(type(value), type | types.FunctionType) else type(value)
    return str(owner.__module__).partition(".")[0]


def is_users(package: str) -> bool:
    """Whether a package is the user's own code, and no installed library."""
    if package in sys.stdlib_module_names or package in (*STATE_PACKAGES, "datasets", "huggingface_hub"):
        return False
    return "-packages" not in str(getattr(sys.modules.get(package), "__file__", ""))


def is_users_frame(frame: Any) -> bool:
    """Whether a frame runs the user's code, and neither a library's nor this."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_ours = frame.f_globals is globals() or package == str(__package__).partition(".")[0]
    return is_users(package) and not is_ours


def checksum(tensor: Tensor) -> int:
    """A CRC of the tensor's bytes."""
    return zlib.crc32(tensor_bytes(tensor))


def tensor_bytes(tensor: Tensor) -> Any:
    """The tensor's values as a buffer."""
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


def refuse_iterator() -> None:
    """Called for the next item of an iterator that cannot be copied."""
    raise RuntimeError("it reads an iterator of yours, which that would use up")


def stand_in(value: Any) -> Any:
    """What takes the place of a value that could not be put back after use; otherwise the value itself."""
    if (kind := type(value)) in SCALARS or kind in (dict, collections.OrderedDict, list, set):
        return value
    package = package_of(value)
    if package in TRACKER_PACKAGES or (package, kind.__name__) == ("_csv", "writer"):
        return mock.MagicMock()
    if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and not is_users(package):
        try:
            return copy.deepcopy(value)
        except Exception:
            return iter(refuse_iterator, 0)
    return value


def names_in_code(code: types.CodeType) -> set[str]:
    """The globals and attributes that a function names, in its inner functions too."""
    inner = [names_in_code(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return set(code.co_names).union(*inner)


def items_of(container: Any) -> list[Any]:
    """A container's items; of a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def refill(container: Any, items: list[Any]) -> None:
    """Give a container back what `items_of` gave."""
    if list(map(id, items_of(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


class Snapshot(contextlib.ExitStack):
    """Undoes, as it closes, every change to what was kept. Each method gives the values to follow next."""

    def keep_attribute(self, owner: Any, name: str) -> list[Any]:
        """Keep one attribute of a module, a class, a cell or an object with slots."""
        try:
            value = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return []
        with contextlib.suppress(AttributeError, TypeError):  # it cannot be set, and so cannot change
            setattr(owner, name, stand_in(value))
            self.callback(setattr, owner, name, value)
        return [value]

    def keep_globals(self, scope: dict[str, Any], names: set[str], seen: tuple[int, ...] = ()) -> list[Any]:
        """Keep the globals of these names, in this module and in the user's modules among them."""
        found = []
        for name in names:
            if name not in scope:
                self.callback(scope.pop, name, None)
                continue
            value = scope[name]
            self.callback(scope.__setitem__, name, value)
            scope[name] = stand_in(value)
            if not inspect.ismodule(value):
                found.append(value)
            elif id(value) not in seen and is_users(package_of(value)):
                found += self.keep_globals(vars(value), names, (*seen, id(value)))
        return found

    def keep_container(self, container: Any) -> list[Any]:
        """Keep the items of a dict, a list, a set or a deque."""
        if not container:
            self.callback(container.clear)
            return []
        items = items_of(container)
        self.callback(refill, container, items)
        if len(container) > MAX_ITEMS:
            return []
        refill(container, [stand_in(item) for item in items])
        return items

    def keep_file(self, file: Any) -> None:
        """Keep an open file's position, and drop what is written to it."""
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            if Path(file.name).is_file():
                self.callback(refill, vars(file), items_of(vars(file)))
                muted = ("write", "writelines", "truncate", "close")
                self.callback(file.seek, file.tell())
                vars(file).update(dict.fromkeys(muted, mock.Mock()))

    def keep(self, value: Any) -> list[Any]:
        """Keep any value but a tensor."""
        kind, package = type(value), package_of(value)
        if issubclass(kind, dict | list | set | collections.deque):
            return [*self.keep_container(value), getattr(value, "__dict__", None)]
        if kind is types.CellType:
            return self.keep_attribute(value, "cell_contents")
        if kind is types.FunctionType:
            found = [vars(value), value.__closure__, value.__defaults__, value.__kwdefaults__]
            if package not in sys.stdlib_module_names and package not in STATE_PACKAGES:
                found += self.keep_globals(value.__globals__, names_in_code(value.__code__))
            return found
        if issubclass(kind, type):
            if not is_users(package):
                return []
            names = [name for name in vars(value) if name == "__call__" or not name.startswith("__")]
            return [*value.__bases__, *(part for name in names for part in self.keep_attribute(value, name))]
        if issubclass(kind, random.Random) and kind is not random.SystemRandom:
            self.callback(value.setstate, value.getstate())
        elif issubclass(kind, torch.Generator | np.random.RandomState):
            self.callback(value.set_state, value.get_state())
        elif issubclass(kind, np.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif kind is np.ndarray and value.flags.writeable and value.size <= MAX_ARRAY:
            self.callback(np.copyto, value, value.copy())
        elif kind is sqlite3.Connection:
            with contextlib.suppress(sqlite3.Error, LookupError):  # it is closed, or another thread's
                was = value.execute("PRAGMA query_only").fetchone()[0]
                self.callback(value.execute, f"PRAGMA query_only = {was}")
                value.execute("PRAGMA query_only = 1")
        elif issubclass(kind, io.IOBase):
            self.keep_file(value)
        elif issubclass(kind, tuple | types.MethodType | functools.partial | property | staticmethod):
            return gc.get_referents(value)[:MAX_ITEMS]
        elif package in STATE_PACKAGES or is_users(package) or hasattr(kind, "state_dict"):
            slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
            found = [part for name in slots if name[0] != "_" for part in self.keep_attribute(value, name)]
            return [*found, kind, getattr(value, "__dict__", None)]
        return []

    def keep_tensor(self, tensor: Tensor, backup: Any) -> None:
        """Keep a tensor's values in a file, from which they are read only if they changed."""
        data, before, offset = tensor.data, checksum(tensor), backup.tell()
        requires_grad, grad = tensor.requires_grad, tensor.grad
        backup.write(tensor_bytes(tensor))

        def restore() -> None:
            tensor.data = data
            tensor.requires_grad, tensor.grad = requires_grad, grad
            if checksum(data) != before:
                backup.seek(offset)
                stored = torch.frombuffer(bytearray(backup.read(data.nbytes)), dtype=data.dtype)
                data.copy_(stored.view(data.shape))

        self.callback(restore)
        tensor.grad = None


def is_plain_leaf(tensor: Tensor) -> bool:
    """Whether a tensor has values of its own in ordinary memory."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_inference():
        return False
    return tensor.is_leaf and tensor.layout == torch.strided and type(tensor.data) is Tensor


def holds_weights(value: Any) -> bool:
    """Whether a value is a library's layer, or a tensor too large to be a count or a scale."""
    if issubclass(type(value), Tensor):
        return is_plain_leaf(value) and value.numel() > 64
    return issubclass(type(value), nn.Module) and package_of(value) in STATE_PACKAGES


@contextlib.contextmanager
def preserved(*roots: Any, weights: bool = True) -> Iterator[None]:
    """Afterwards, all that the roots lead to is as it was. Leaving out the `weights` is much quicker."""
    with tempfile.TemporaryFile() as backup, Snapshot() as snapshot:
        seen: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            value = pending.pop()
            if id(value) in seen or type(value) in SCALARS or (not weights and holds_weights(value)):
                continue
            seen[id(value)] = value
            if issubclass(type(value), Tensor):
                if is_plain_leaf(value):
                    snapshot.keep_tensor(value, backup)
            elif not issubclass(type(value), types.ModuleType):
                pending += snapshot.keep(value)
        yield
