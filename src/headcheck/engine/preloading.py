"""Choose the slow imports that the warm parent does once, in place of every run."""

from collections.abc import Collection, Iterable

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


def heavy_imports(
    sources: Iterable[str], own: Collection[str] = (), every_part: bool = True
) -> tuple[str, ...]:
    """The heavy libraries that this code imports and does not `own`, with the parts of them that it uses.

    Without `every_part`, a part counts only where an unindented statement imports it. A name that turns out
    to be no module is passed over.
    """
    texts = list(sources)
    names = {name for text in texts for name in imported_names(text)}
    libraries = (names & HEAVY) - set(own)
    if libraries and not every_part:
        names = {name for text in texts for name in imported_names(text, unindented=True)}
    parts = {name for name in names if name.partition(".")[0] in libraries}
    late = {
        module for owner, word, module in _DEFERRED if owner in libraries and any(word in t for t in texts)
    }
    return tuple(sorted(libraries | parts | late))
