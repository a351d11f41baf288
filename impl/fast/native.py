"""Compile a C file on first use, and keep the library in `__pycache__` as Python keeps bytecode."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch


def _commands() -> list[list[str]]:
    """Best first. On Linux, GCC's OpenMP library is the one that torch has loaded, so they share threads."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O3", "-shared", "-fPIC"]
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        command += ["-mavx2", "-mf16c"]  # not -march=native: other machines may share this folder
    return [[*command, "-fopenmp"], command] if sys.platform == "linux" else [command]


def _compile(source: Path, library: Path) -> None:
    for command in _commands():
        done = subprocess.run([*command, source, "-o", library], capture_output=True)
        if not done.returncode:
            return
    raise OSError(done.stderr.decode(errors="replace"))


def load(source: Path) -> ctypes.CDLL:
    """Raises `OSError` where no compiler works."""
    recipe = repr((source.read_bytes(), _commands(), platform.machine()))
    kept = source.parent / "__pycache__" / f"{source.stem}.{hashlib.sha256(recipe.encode()).hexdigest()}.so"
    try:
        return ctypes.CDLL(str(kept))
    except OSError:  # missing, or made for another system
        pass
    try:
        kept.parent.mkdir(exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=kept.parent)
    except OSError:  # a read-only installation compiles once in each process
        scratch = tempfile.TemporaryDirectory()
        kept = Path(scratch.name, kept.name)
    with scratch:
        built = Path(scratch.name, kept.name)
        _compile(source, built)
        return ctypes.CDLL(str(built.replace(kept)))
