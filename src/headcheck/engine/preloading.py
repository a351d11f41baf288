"""Choose the slow imports that the warm parent does once, in place of every run."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from headcheck.support.imports import imported_names

# Slow to import, and safe to share between forks. A project or an assignment names others with `preload`.
HEAVY = frozenset(
    {"numpy", "scipy", "pandas", "pyarrow", "sklearn", "jsonschema", "networkx", "sympy", "PIL"}
    | {"torch", "torchvision", "safetensors", "transformers", "accelerate", "datasets", "einops", "jaxtyping"}
)
# What a library imports only on first use: the library, a word of code that uses it, and the module.
_DEFERRED = (
    ("torch", "optim", "torch._dynamo"),
    ("torch", "torch.compile", "torch._inductor.compile_fx"),
    ("torch", "assert_close", "torch.distributed.tensor"),
    ("safetensors", "safetensors.torch", "safetensors.torch"),
    ("numpy", "testing", "numpy.testing"),
    ("numpy", "random", "numpy.random"),
)


def _choose(names: set[str], texts: Collection[str], own: Collection[str]) -> tuple[str, ...]:
    libraries = (names & HEAVY) - set(own)
    parts = {name for name in names if name.partition(".")[0] in libraries}
    late = {
        module for owner, word, module in _DEFERRED if owner in libraries and any(word in t for t in texts)
    }
    return tuple(sorted(parts | late))


def heavy_imports(sources: Iterable[str], own: Collection[str] = ()) -> tuple[str, ...]:
    """The heavy libraries that this code imports and does not `own`, with the parts of them that it uses.

    A name that turns out to be no module is passed over.
    """
    texts = list(sources)
    return _choose({name for text in texts for name in imported_names(text)}, texts, own)


def likely_imports(sources: Iterable[str], nearest: Collection[str], own: Collection[str]) -> tuple[str, ...]:
    """The same for a project, of which the tests use little. The survey finds what this leaves out.

    Only what is imported with one of the `sources` counts, and what the `nearest` of them seem to use.
    """
    return _choose({name for text in sources for name in imported_names(text, eager=True)}, nearest, own)


def reachable(sources: Mapping[str, str], starts: Iterable[str]) -> list[str]:
    """These paths, and those of the `sources` that they may import, however indirectly."""
    by_name = defaultdict(list)
    for path in sources:
        parts = path.removesuffix(".py").removesuffix("/__init__").split("/")
        for first in range(len(parts)):
            by_name[".".join(parts[first:])].append(path)
    found = list(starts)
    seen = set(found)
    for path in found:
        new = {
            other for name in imported_names(sources[path], path) for other in by_name.get(name, ())
        } - seen
        found += sorted(new)
        seen |= new
    return found
