"""Choose the libraries that are imported once, in the process from which all of a project's runs descend."""

import re
from collections.abc import Iterable, Mapping

from headcheck.course.preloading import deferred_imports
from headcheck.gate.project.layout import Layout, imported_names
from headcheck.support.trees import is_under

# Slow to import, and safe to share between forks. A project names others with `preload`.
_HEAVY = (
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "jsonschema"),
    *("torch", "safetensors.torch", "transformers", "accelerate", "datasets"),
)
_UNCONDITIONAL = re.compile(rb"^(?:from[ \t]+[\w.]+[ \t]+)?import[ \t]+(?:\([^)]*\)|.+)", re.MULTILINE)


def libraries_to_preload(
    layout: Layout, files: Mapping[str, bytes], folders: list[str], own: Iterable[str]
) -> tuple[str, ...]:
    """The heavy libraries that the code in `folders` imports, and the parts of them that load on first use.

    A part counts only where an unindented statement imports it, as the others may never run.
    """
    code = [path for path in layout.imports if is_under(path, folders)]
    imported = {name for path in code for name in layout.imports[path]}
    tops = {name.partition(".")[0] for name in own}
    names = [name for name in _HEAVY if name in imported and name.partition(".")[0] not in tops]
    if not names:
        return ()
    statements = b"\n".join(found for path in code for found in _UNCONDITIONAL.findall(files[path]))
    inside = tuple(f"{name}." for name in names)
    parts = sorted(name for name in imported_names(statements) if name.startswith(inside) and "*" not in name)
    return (*names, *parts, *deferred_imports(names, [files[path].decode("latin-1") for path in code]))
