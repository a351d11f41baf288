"""Find the functions and classes that an entry of `imports.banned` stands for."""

import builtins
import inspect
import sys
from collections.abc import Iterator
from pkgutil import resolve_name
from types import ModuleType

_TORCH_SPELLINGS = ("torch", "torch.Tensor", "torch.nn.functional", "torch.special", "torch.linalg")
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def is_written_in_c(kind: type) -> bool:
    """Whether a class cannot be patched."""
    return bool(kind.__flags__ & _IMMUTABLE)


def whole_name(name: str) -> str:
    """`whole_name("sorted")` is "builtins.sorted"."""
    return f"builtins.{name}" if name in vars(builtins) else name


def spellings(name: str) -> Iterator[tuple[object, str]]:
    """The owner and attribute of a name, and of torch's other names for the same operation.

    So `torch.softmax` stands for `x.softmax`, `F.softmax` and `nn.Softmax` too.
    """
    owner, _, last = name.rpartition(".")
    yield resolve_name(owner), last
    if owner in _TORCH_SPELLINGS and last.islower():
        yield from ((other, last) for other in map(resolve_name, _TORCH_SPELLINGS) if hasattr(other, last))
        plain, layers = last.replace("_", ""), resolve_name("torch.nn")
        yield from (
            (layers, n) for n in dir(layers) if n[0].isupper() and n.lower() in (plain, f"{plain}loss")
        )


def public_modules(package: str) -> Iterator[ModuleType]:
    """The package, and those of its public modules that have been imported."""
    for name, module in list(sys.modules.items()):
        inside = f"{name}.".startswith(f"{package}.") and "._" not in name.removeprefix(package)
        if inside and isinstance(module, ModuleType):
            yield module


def members(module: ModuleType, package: str) -> Iterator[str]:
    """What a ban of `package` covers of one of its modules: the functions and classes that are its own.

    Exceptions and classes written in C, such as `numpy.float64`, are left, as code must be able to name them.
    """
    library = package.partition(".")[0]
    for attribute, value in list(vars(module).items()):
        if attribute.startswith("_") or not callable(value):
            continue
        home = str(getattr(value, "__module__", None) or package).lstrip("_")
        own = home.startswith((package, f"{library}._")) or (inspect.isbuiltin(value) and home == library)
        if own and not (
            isinstance(value, type) and (issubclass(value, BaseException) or is_written_in_c(value))
        ):
            yield attribute
