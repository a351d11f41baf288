"""Refuse a bad name for an output file before any work is done."""

import os
from collections.abc import Iterable
from pathlib import Path

from headcheck.support.errors import UsageError

# No report has such a name, so it is a slip that would destroy code, data or weights.
_NEVER_REPLACED = (".py", ".toml", ".csv", ".tsv", ".npy", ".safetensors")


def check_outputs(inputs: Iterable[Path | None] = (), **outputs: Path | None) -> None:
    """Check that each flag's file can be written, and is neither an input nor another flag's."""
    from headcheck.support.files import check_writable

    taken = {os.path.realpath(path) for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        check_writable(path)
        if path.is_dir() or path.suffix.lower() in _NEVER_REPLACED or os.path.realpath(path) in taken:
            raise UsageError(f"{path}: --{flag} needs the name of a file that it may replace")
        taken.add(os.path.realpath(path))
