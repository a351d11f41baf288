"""Which files a contained run may read.

Landlock can only allow. So a tree with something hidden inside it is allowed entry by entry, around the hole.
"""

import glob
import importlib.util
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from headcheck.sandbox.policy import Policy

_SYSTEM = """
    /bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64 /usr/share/locale
    /usr/share/zoneinfo /etc/group /etc/ld.so.cache /etc/localtime /etc/mime.types /etc/nsswitch.conf
    /etc/os-release /etc/passwd /etc/ssl/openssl.cnf /proc/cpuinfo /proc/meminfo /sys/devices/system/cpu
    /dev/random /dev/urandom /dev/zero
"""
_PACKAGES = ("headcheck", "headcheck.impl", "headcheck.mutants", "headcheck.oracles", "headcheck.properties")


@dataclass(frozen=True)
class Readable:
    """The paths that Landlock is told to allow."""

    trees: tuple[str, ...]
    files: tuple[str, ...]
    listings: tuple[str, ...]  # folders around a hole: imports must still list them


def readable(policy: Policy) -> Readable:
    """The system, Python, headcheck and the policy's own paths, less what the policy hides."""
    hidden = {form for name in policy.hidden for form in _forms(Path(name).absolute())}
    # A hidden folder may hold the installation itself, as when a class is graded beside its venv.
    needed = _real([*_SYSTEM.split(), *_interpreter(), *_headcheck(), *policy.readable]) - hidden
    private = _real([Path("~").expanduser(), tempfile.gettempdir(), Path.cwd()])
    imported = {
        path
        for path in _real(_import_paths())
        if not _within(path, hidden) and not any(place.is_relative_to(path) for place in private)
    }
    around = {parent for path in hidden for parent in path.parents}
    found: set[Path] = set()
    for root in sorted(needed | imported):
        if _within(root, hidden) or not _within(root, found - around):
            found.update(_carve(root, hidden, around))
    return Readable(
        trees=tuple(str(path) for path in sorted(found - around) if path.is_dir()),
        files=tuple(str(path) for path in sorted(found - around) if not path.is_dir()),
        listings=tuple(str(path) for path in sorted(found & around) if path.is_dir()),
    )


def _carve(path: Path, hidden: set[Path], around: set[Path]) -> Iterator[Path]:
    if path in hidden or path.is_symlink():  # a link is judged by where it leads
        return
    yield path
    if path in around and path.is_dir():
        for entry in path.iterdir():
            yield from _carve(entry, hidden, around)


def _forms(path: Path) -> Iterator[Path]:
    """A hidden path, and the other places that hold the same code."""
    yield path.resolve()
    if path.suffix == ".py":
        for source in (path, path.resolve()):
            cache = source.parent.resolve() / "__pycache__"
            yield from cache.glob(f"{glob.escape(source.stem)}.*.pyc")
            yield cache / f"{source.stem}.{sys.implementation.cache_tag}.pyc"  # it may be written later
    elif (path / "__init__.py").is_symlink():  # a strict editable install links file by file
        yield (path / "__init__.py").resolve().parent


def _interpreter() -> Iterator[str | Path]:
    yield sys.executable
    yield from (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    yield from site.getsitepackages()
    for prefix in (sys.prefix, sys.base_prefix):
        yield from (Path(prefix, name) for name in ("lib", "lib64", "pyvenv.cfg"))


def _headcheck() -> Iterator[Path]:
    """Our own folders, which an editable install keeps off `sys.path`."""
    for name in _PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            yield from (Path(spec.origin).parent, Path(spec.origin).resolve().parent)


def _import_paths() -> Iterator[str]:
    yield from (entry for entry in sys.path if Path(entry).is_absolute())
    for name, module in list(sys.modules.items()):
        if "." not in name:
            yield from getattr(module, "__dict__", {}).get("__path__") or ()


def _real(names: Iterable[str | Path]) -> set[Path]:
    found = set()
    for name in names:
        try:
            found.add(Path(name).resolve(strict=True))
        except OSError:
            continue
    return found


def _within(path: Path, places: set[Path]) -> bool:
    return path in places or not places.isdisjoint(path.parents)
