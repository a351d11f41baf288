"""Choose the slow imports that the warm parent does once, in place of every run."""

from collections.abc import Collection, Iterable

from headcheck.course.modules import imported_names, top_of

# Slow to import, and safe to share between forks. An assignment names others with `imports.preload`.
_HEAVY = frozenset(
    {"numpy", "scipy", "pandas", "sklearn", "torch", "torchvision", "safetensors", "transformers"}
    | {"jsonschema", "networkx", "sympy", "einops", "jaxtyping", "PIL"}
)
# What a library imports only on first use: the library, a word of code that uses it, and the module.
_DEFERRED = (
    ("torch", "optim", "torch._dynamo"),
    ("torch", "assert_close", "torch.distributed.tensor"),
    ("numpy", "testing", "numpy.testing"),
    ("numpy", "random", "numpy.random"),
)


def heavy_imports(sources: Iterable[str]) -> tuple[str, ...]:
    """The slow modules that this code imports. A name that turns out to be no module is passed over."""
    texts = list(sources)
    names = {name for text in texts for name in imported_names(text) if top_of(name) in _HEAVY}
    libraries = set(map(top_of, names))
    return tuple(sorted({*libraries, *names, *deferred_imports(libraries, texts)}))


def deferred_imports(libraries: Collection[str], texts: Collection[str]) -> list[str]:
    """The parts of these libraries that load on first use, and that this code seems to use."""
    return [late for owner, word, late in _DEFERRED if owner in libraries and any(word in t for t in texts)]
