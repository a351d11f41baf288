"""Stop an implementation from calling what the assignment asks it to write, under whatever alias.

Each banned function is replaced, in its library's public modules, by one that looks at its caller. So tests
and libraries use it as before. A call that the implementation makes never returns, and fails the test.
"""

import ast
import builtins
import contextlib
import functools
import importlib.abc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from pkgutil import resolve_name
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from headcheck.engine.child.reasons import Area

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


class BannedCallError(BaseException):
    """No `except Exception` catches this, in the implementation, in a test or in Hypothesis."""

    def __init__(self, line: str, name: str) -> None:
        super().__init__(f"{line} uses {name}, which this assignment bans")


class _Callable:
    """Stands for a callable object that has attributes of its own, such as a NumPy ufunc."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self._original, self._call = original, call

    __call__ = property(lambda self: self._call)  # adds no frame, so the caller stays in view

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _LikeOriginal(type):
    """The metaclass of a stand-in for a class. Whatever is an instance of the original is one of it."""

    def __instancecheck__(cls, instance: object) -> bool:
        original = vars(cls).get("_original")
        return isinstance(instance, original) if original else super().__instancecheck__(instance)


class Ban(importlib.abc.MetaPathFinder):
    """The banned names of one run, in force from now on."""

    def __init__(self, names: tuple[str, ...], solution: Area) -> None:
        """Raises LookupError for a name that does not exist or cannot be watched."""
        self._solution = solution
        self._names: dict[int, str] = {}  # of the functions and classes as the implementation gets them
        self._made: dict[int, tuple[object, str, str]] = {}  # instances built by its import, with the line
        self._importing = 0  # how many of its modules are being imported; what they do then is no use
        self._loading = 0  # the same for the modules of banned packages
        self._swaps: dict[int, tuple[object, object]] = {}  # by the id of an original: it, and its stand-in
        self._packages: list[str] = []
        self._covered: set[ModuleType] = set()
        self._libraries = {name.partition(".")[0] for name in names}
        for name in names:
            try:
                if isinstance(resolve_name(whole := whole_name(name)), ModuleType):
                    self._packages.append(name)
                    continue
                for owner, attribute in spellings(whole):
                    self._watch(owner, attribute, name)
            except (ImportError, AttributeError, ValueError, TypeError) as error:
                raise LookupError(f"imports.banned: {name} cannot be watched: {error}") from None
        self._cover_libraries()
        sys.meta_path.insert(0, self)

    def _cover_libraries(self) -> None:
        """Watch what has been imported of the banned packages, and replace the libraries' own aliases."""
        for package in self._packages:
            for module in [m for m in public_modules(package) if m not in self._covered]:
                self._covered.add(module)
                for attribute in members(module, package):
                    with contextlib.suppress(AttributeError, TypeError):  # a class that refuses to be patched
                        self._watch(module, attribute, f"{module.__name__}.{attribute}")
        for scope in (vars(m) for library in self._libraries for m in public_modules(library)):
            scope.update({key: self._swaps[id(v)][1] for key, v in scope.items() if id(v) in self._swaps})

    def _watch(self, owner: object, attribute: str, name: str) -> None:
        original = getattr(owner, attribute)
        if id(original) in self._names:
            return
        if not callable(original):
            raise TypeError("it is neither a function, a class nor a module")
        if isinstance(original, type) and not is_written_in_c(original):
            self._watch_class(original, name)
            return
        watched = (
            self._swaps[id(original)][1] if id(original) in self._swaps else self._stand_in(original, name)
        )
        self._swaps[id(original)] = original, watched
        self._names.setdefault(id(watched), name)
        unbound = isinstance(inspect.getattr_static(owner, attribute, None), staticmethod | classmethod)
        setattr(owner, attribute, staticmethod(watched) if unbound else watched)  # type: ignore[arg-type]

    def _line(self, caller: FrameType) -> str | None:
        """The caller's line, if it is the implementation's."""
        return self._solution.place(caller.f_code.co_filename, caller.f_lineno)

    def _stand_in(self, original: Any, name: str) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not self._importing and (line := self._line(sys._getframe(1))):
                raise BannedCallError(line, name)
            return original(*arguments, **keywords)

        def new(cls: type, *arguments: Any, **keywords: Any) -> Any:
            if not self._importing and (line := self._line(sys._getframe(1))):
                raise BannedCallError(line, name)
            plain = "_original" in vars(cls)
            return (
                original(*arguments, **keywords) if plain else original.__new__(cls, *arguments, **keywords)
            )

        if isinstance(original, type):
            return _LikeOriginal(original.__name__, (original,), {"__new__": new, "_original": original})
        return functools.wraps(original)(call) if inspect.isroutine(original) else _Callable(original, call)

    def _watch_class(self, banned: type, name: str) -> None:
        """Building an instance is the use. One that the tests built and handed over may be called freely."""
        build = banned.__init__  # type: ignore[misc]
        self._names[id(banned)] = name

        @functools.wraps(build)
        def __init__(instance: object, *arguments: Any, **keywords: Any) -> None:
            line = self._line(sys._getframe(1)) or self._definition(type(instance))
            if line and not self._importing:
                raise BannedCallError(line, name)
            if line:
                self._made[id(instance)] = instance, line, name
            if build is not object.__init__:  # which takes no arguments once it is overridden
                build(instance, *arguments, **keywords)

        banned.__init__ = __init__  # type: ignore[misc]
        for attribute, method in list(vars(banned).items()):
            if isinstance(method, FunctionType) and (attribute == "__call__" or attribute[0] != "_"):
                setattr(banned, attribute, self._watched_method(method))

    def _watched_method(self, method: FunctionType) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(instance: object, /, *arguments: Any, **keywords: Any) -> Any:
            if not self._importing and id(instance) in self._made:
                raise BannedCallError(*self._made[id(instance)][1:])
            return method(instance, *arguments, **keywords)

        return call

    def _definition(self, kind: type) -> str | None:
        """Where the implementation defines this class, if it does."""
        return self._binding(sys.modules.get(kind.__module__), kind.__name__)

    def _binding(self, module: object, name: str) -> str | None:
        """The last line of one of the implementation's modules that binds a name."""
        file = str(getattr(module, "__file__", None))
        if not self._solution.place(file):
            return None
        lines = [
            node.lineno
            for node in ast.walk(ast.parse(Path(file).read_bytes()))
            if (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name)
            or (isinstance(node, ast.alias) and (node.asname or node.name) == name)
            or (isinstance(node, ast.ClassDef) and node.name == name)
        ]
        return self._solution.place(file, max(lines, default=1))

    def _banned_name(self, value: object) -> str | None:
        while (
            isinstance(value, functools.partial | staticmethod | MethodType) and id(value) not in self._names
        ):
            value = value.func if isinstance(value, functools.partial) else value.__func__
        return self._names.get(id(value))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Leave the finding to the other finders, but learn when a module that matters here has run."""
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        banned = tuple(f"{package}." for package in self._packages)
        if spec and spec.loader and self._solution.place(str(spec.origin)):
            vars(spec.loader)["exec_module"] = functools.partial(self._run_module, spec.loader.exec_module)
        elif spec and isinstance(spec.loader, SourceFileLoader) and name.startswith(banned):
            vars(spec.loader)["exec_module"] = functools.partial(self._load_library, spec.loader.exec_module)
        return spec

    def _load_library(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        """A package is patched only once it is whole."""
        self._loading += 1
        try:
            run(module)
        finally:
            self._loading -= 1
        if not self._loading:
            self._cover_libraries()

    def _run_module(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._importing += 1
        try:
            run(module)
        finally:
            self._importing -= 1
        if not self._importing:
            self._refuse_aliases()

    def _refuse_aliases(self) -> None:
        """Replace each alias such as `softmax = torch.softmax`, whose calls show no frame of its owner."""
        for module in list(sys.modules.values()):
            scope = vars(module) if isinstance(module, ModuleType) else {}
            if not self._solution.place(str(scope.get("__file__"))):
                continue
            classes = [v for v in scope.values() if isinstance(v, type) and v.__module__ == module.__name__]
            for owner in (module, *classes):
                for attribute, value in list(vars(owner).items()):
                    if name := self._banned_name(value):
                        setattr(
                            owner,
                            attribute,
                            self._refusal(value, str(self._binding(module, attribute)), name),
                        )

    def _refusal(self, alias: object, bound_at: str, name: str) -> object:
        def refuse(*arguments: object, **keywords: object) -> None:
            raise BannedCallError(self._line(sys._getframe(1)) or bound_at, name)

        if isinstance(alias, type):  # it may still be asked whether something is one
            return _LikeOriginal(alias.__name__, (), {"__new__": refuse, "_original": alias})
        return refuse
