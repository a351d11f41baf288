"""Turn what the user named into a Python object, before anything decides what kind of thing it is."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from headcheck.auditing.findings import ModelError
from headcheck.auditing.portable.loading import Made, made_by, made_in_file, takes_input
from headcheck.support.errors import HeadcheckError, UsageError
from headcheck.support.files import read_bytes, read_source


@dataclass(frozen=True)
class Target:
    """What is to be audited: an object, or the name of a folder or a hub repository."""

    name: str
    value: Any
    factory: Callable[[], Any] | None = None  # the function or class that returned `value`
    path: str | None = None  # for `file.py:name`, the file's absolute path
    attribute: str | None = None
    source: str | None = None  # the file's text, if Python could not read it as it is saved
    made: Made | None = None


def _run(name: str, make: Callable[[], Made]) -> Made:
    torch.manual_seed(0)
    try:
        return make()
    except HeadcheckError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{name}: cannot be loaded ({ModelError(error)})") from None


def _in_file(spec: str) -> Target:
    file, _, attribute = spec.rpartition(":")
    text = read_source(Path(file))
    source = None if read_bytes(Path(file)).replace(b"\r\n", b"\n") == text.encode() else text
    path = str(Path(file).resolve())
    made = _run(spec, lambda: made_in_file(path, source, attribute))
    return Target(spec, made.value, made.factory, path, attribute, source, made)


def resolve(model: Any) -> Target:
    """Run `file.py:name`, and call a function that takes no arguments. Anything else stands for itself."""
    if isinstance(model, str | Path):
        if re.fullmatch(r".+\.py:[\w.]+", name := str(model), re.S):
            return _in_file(name)
        if name.endswith((".py", ".py:")):
            raise UsageError(f"{name}: say what to audit in it, as in {name.rstrip(':')}:model")
        return Target(name, name)
    name = str(getattr(model, "name_or_path", None) or getattr(model, "__name__", type(model).__name__))
    if inspect.isfunction(model) and not takes_input(model):
        made = _run(name, lambda: made_by(lambda: (model, {})))
        return Target(name, made.value, model, made=made)
    return Target(name, model)
