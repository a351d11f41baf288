"""Read the expressions that `--call` states. Importing this is instant."""

import ast
from collections.abc import Iterable

from headcheck.support.errors import UsageError

LABELS = frozenset({"labels", "starts", "ends"})
MODEL_NAMES = (
    *("ids", "mask", "pads", "lengths", "types", "texts", "decoder_ids", *sorted(LABELS)),
    *("rejected_ids", "rejected_mask", "rejected_types"),
)
PAIR_NAMES = ("chosen", "rejected", "margin", "reference_chosen", "reference_rejected")


def names_in(expression: str) -> set[str]:
    """The variables that an expression reads."""
    return {node.id for node in ast.walk(ast.parse(expression, mode="eval")) if isinstance(node, ast.Name)}


def checked(stated: Iterable[str] | str | None) -> tuple[str, ...]:
    """The one or two expressions, if each calls `model` on inputs that the audit can make."""
    found = tuple(text.strip() for text in ([stated] if isinstance(stated, str) else stated or ()))
    for text in found:
        try:
            names = names_in(text)
        except (SyntaxError, ValueError, RecursionError):
            raise UsageError(
                f"--call {text!r:.200}: not a Python expression, such as 'model(ids, mask)'"
            ) from None
        if unknown := sorted(names - {"model", "torch", "Fields", *MODEL_NAMES, *PAIR_NAMES}):
            known = ", ".join((*MODEL_NAMES, *PAIR_NAMES))
            raise UsageError(
                f"--call {text!r:.200}: there is no input {unknown[0]!r}: the inputs are {known}"
            )
        if "model" not in names or not names & {"ids", "texts", "chosen"}:
            raise UsageError(f"--call {text!r:.200}: it must call `model` on ids, texts or chosen rewards")
    if len(found) > 2:
        raise UsageError("--call is given once for the outputs, and at most once more for the loss")
    return found
