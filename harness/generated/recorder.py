"""Runs beside the code under test, and writes down what one function was given and what it gave back."""

import functools
import hashlib
import json
import os
import re
import reprlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

MAX_CALLS = 2000  # for each test
MAX_OBJECTS, MAX_BYTES = 5000, 2**24
_PRIVATE = str(Path.cwd().parent)  # differs from run to run
_TEMPORARY = re.compile(re.escape(_PRIVATE) + r"(/tmp/tmp\w{8})?")


class _Fingerprint:
    """Equal for equal values, in any process. `whole` is false if a part could not be looked into."""

    def __init__(self, value: object) -> None:
        self._hash, self.whole = hashlib.sha256(), True
        self._open: set[int] = set()
        self._objects = 0
        try:
            self._add(value)
        except Exception:  # the object's own hooks may raise anything
            self.whole = False
        self.text = self._hash.hexdigest()[:16]

    def _note(self, value: object) -> None:
        self._hash.update(_TEMPORARY.sub("", repr(value)).encode(errors="replace"))

    def _add(self, value: Any) -> None:
        self._objects += 1
        if self._objects > MAX_OBJECTS:
            raise OverflowError
        self._note(type(value).__name__)
        if id(value) not in self._open:
            self._open.add(id(value))
            for part in self._parts(value):
                self._add(part)
            self._open.remove(id(value))

    def _parts(self, value: Any) -> list[Any]:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if isinstance(value, PurePath) or (isinstance(value, str) and value.startswith(_PRIVATE)):
            self._note(value)
            self._add_files(Path(value))
        elif value is None or isinstance(value, int | float | complex | str | bytes | range | slice):
            self._note(value)
        elif torch and isinstance(value, torch.Tensor):
            self._note((value.dtype, tuple(value.shape), value.requires_grad, _leaves(value)))
            if not value.is_meta:
                self._hash.update(
                    value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
                )
            return [value.grad] if value.is_leaf else []
        elif numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype != object:
            self._note((value.dtype, value.shape))
            self._hash.update(value.tobytes())
        elif isinstance(value, Mapping):
            return list(value.items())
        elif isinstance(value, set | frozenset):
            self._note(sorted(_Fingerprint(item).text for item in value))
        elif isinstance(value, list | tuple):
            self._note(len(value))
            return list(value)
        elif isinstance(value, type | ModuleType | BuiltinFunctionType):
            self._note(value.__name__)
        elif isinstance(value, FunctionType | MethodType):
            self._note(value.__name__)
            self.whole = False
        elif hasattr(value, "__dict__") and not isinstance(value, BaseException):
            return [vars(value)]
        elif " at 0x" in repr(value):
            self.whole = False
        else:
            self._note(value)
        return []

    def _add_files(self, path: Path) -> None:
        """A function that is handed a temporary path is likely to give its result there."""
        if not str(path).startswith(f"{_PRIVATE}/tmp/"):
            self.whole = False
            return
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                self._note(file)
                with file.open("rb") as opened:
                    self._hash.update(opened.read(MAX_BYTES))


def _leaves(tensor: Any) -> int:
    """How many parameters a gradient would reach."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return sum(hasattr(node, "variable") for node in seen)


class _Brief(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        if hasattr(x, "tolist") and hasattr(x, "shape"):
            values = ", ".join(
                f"{v:.9g}" if isinstance(v, float) else repr(v) for v in x.reshape(-1)[:4].tolist()
            )
            more = ", ..." * (len(x.reshape(-1)) > 4)
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}({values}{more})"
        plain = x is None or isinstance(x, int | float | complex | bytes | range | slice)
        return super().repr_instance(x, level) if plain else f"<{type(x).__name__}>"


def _brief(value: object) -> str:
    try:
        return _TEMPORARY.sub("...", _Brief().repr(value))[:200]
    except Exception:
        return f"<{type(value).__name__}>"


def record(log: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that appends a JSON line to `log` for each call that the function finishes."""
    counts: dict[str, int] = {}

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def recorded(*arguments: Any, **named: Any) -> Any:
            test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
            counts[test] = counts.get(test, 0) + 1
            if counts[test] > MAX_CALLS:
                return function(*arguments, **named)
            before = _Fingerprint((arguments, named))
            shown = [*map(_brief, arguments), *(f"{name}={_brief(value)}" for name, value in named.items())]
            result: Any = None
            try:
                result = function(*arguments, **named)
                said = f"returned {_brief(result)}"
                return result
            except BaseException as error:
                result, said = type(error), f"raised {type(error).__name__}"
                raise
            finally:
                gave, after = _Fingerprint(result), _Fingerprint((arguments, named))
                call = {
                    "test": test,
                    "given": before.text,
                    "gave": gave.text,
                    "left": after.text,
                    # A call that returns nothing and changes no argument did its work out of sight.
                    "seen": gave.whole and counts[test] < MAX_CALLS,
                    "silent": result is None and after.text == before.text,
                    "call": f"{function.__name__}({', '.join(shown)[:300]})",
                    "said": said,
                }
                handle = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
                os.write(handle, json.dumps(call).encode() + b"\n")
                os.close(handle)

        return recorded

    return decorate
