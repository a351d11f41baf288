"""Building a run from a Python file, anew each time."""

import inspect
import sys
import types
from pathlib import Path
from typing import Any


def run_in_file(path: str, name: str, source: str | None = None) -> Any:
    """Run the file, and return what `name` is in it, or what it returns if it is a function."""
    file = types.ModuleType(f"audited_{Path(path).stem}")
    file.__file__, sys.modules[file.__name__] = path, file
    if str(Path(path).parent) not in sys.path:
        sys.path.insert(0, str(Path(path).parent))
    exec(compile(source or Path(path).read_bytes(), path, "exec"), vars(file))
    found: Any = file
    for part in name.split("."):
        found = getattr(found, part)
    return found() if inspect.isroutine(found) else found
