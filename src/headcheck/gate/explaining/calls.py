"""What one call did, and how two calls differ. Explanations and written tests both rest on this."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from headcheck.gate.explaining.differences import MISSING, Difference, differences
from headcheck.gate.explaining.observations import Leaf, Leaves

RESULT, PRINTED = "result", "capsys.readouterr().out"  # paths, as a test would read them


@dataclass(frozen=True)
class RecordedCall:
    """What one call was given, and what came of it."""

    shown: str = ""  # the call in a few words
    given: dict[str, str] = field(default_factory=dict)  # a digest of each argument
    precision: str = "float64"  # the coarsest among the arguments
    error: str = ""  # the class of what it raised
    result: Leaves = field(default_factory=dict)
    state: Leaves = field(default_factory=dict)  # of the arguments, afterwards
    gradients: Mapping[tuple[str, str], Leaf] = field(default_factory=dict)  # by output and input
    whole: bool = True  # nothing of the result was out of sight

    def to_json(self, with_numbers: bool = True) -> str:
        def rows(leaves: Mapping[Any, Leaf]) -> list[Any]:
            return [
                [key, *leaf[:5], base64.b64encode(leaf.numbers or b"").decode() if kept else None]
                for key, leaf in leaves.items()
                for kept in [leaf.numbers is not None and (with_numbers or len(leaf.numbers) <= 128)]
            ]

        parts = {name: rows(getattr(self, name)) for name in ("result", "state", "gradients")}
        return json.dumps(vars(self) | parts)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        for name in ("result", "state", "gradients"):
            fields[name] = {
                (tuple(key) if isinstance(key, list) else key): Leaf(
                    form, kind, words, dtype, tuple(shape), None if data is None else base64.b64decode(data)
                )
                for key, form, kind, words, dtype, shape, data in fields[name]
            }
        return cls(**fields)


class Change(NamedTuple):
    """One way in which the mutant's call differs from the original's."""

    part: Literal["error", "result", "gradient", "state"]
    path: str
    difference: Difference
    output: str = ""  # for a gradient: of this output, with respect to `path`

    def sentence(self) -> str:
        """The words that follow the call."""
        part, path, found, output = self
        if part == "error":
            old, new = (
                f"raised {error}" if error else "returned" for error in (found.original, found.mutant)
            )
            return f" {new}, where the original {old}"
        if part == "gradient":
            subject = f"{path}.grad" if output == RESULT else f"from {output}, {path}.grad"
            return f": the gradient differs, and no assertion checks it: {found.describe(subject)}"
        if part == "result":
            if path == RESULT and found.aspect == "value" and not found.index and found.size <= 1:
                return f" returned {found.mutant}, where the original returned {found.original}"
            return f": {found.describe(path)}"
        if path == PRINTED:
            return f": {found.describe('what it printed')}"
        if found.aspect != "presence":
            return f": afterwards {found.describe(path)}"
        if found.original == MISSING:
            return f": it changed {path}, which the original leaves alone"
        return f": it left {path} alone, which the original changes"


def changes(original: RecordedCall, mutant: RecordedCall) -> list[Change]:
    """The most telling first. Those of rounding are among them."""
    if original.error != mutant.error:
        return [Change("error", "", Difference("value", original.error, mutant.error))]
    precision = original.precision
    found = [Change("result", *pair) for pair in differences(original.result, mutant.result, precision)]
    for (output, given), difference in differences(original.gradients, mutant.gradients, precision):
        found.append(Change("gradient", given, difference, output))
    found += [Change("state", *pair) for pair in differences(original.state, mutant.state, precision)]
    # If a gradient is lost, the gradient itself says more than that it is no longer tracked.
    return sorted(found, key=lambda change: change.path.endswith(".requires_grad"))
