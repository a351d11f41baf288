"""Mutation operators for the mistakes that people make in torch and NumPy code.

An operator is a function from one syntax node to the rewrites that it suggests. It reads only the source:
nothing here imports torch or runs the code. The operators that suit any Python are in `structure`.
"""

import ast
from collections.abc import Callable, Iterable, Iterator

from headcheck.mutants.operators import arguments, axes, gradients, masks, numerics, patterns
from headcheck.mutants.operators.source import Rewrite
from headcheck.mutants.operators.tensors import TensorCode

Operator = Callable[[TensorCode, ast.AST], Iterable[Rewrite]]

OPERATORS: dict[str, Operator] = {
    "axis": axes.other_axis,
    "keepdim": axes.keepdim,
    "aggregate": axes.aggregate,
    "transpose": axes.transpose,
    "squeeze": axes.squeeze,
    "stack-order": axes.stack_order,
    "pattern-axes": patterns.swapped_axes,
    "pattern-factors": patterns.regrouped_factors,
    "pattern-reduction": patterns.other_reduction,
    "mask-dropped": masks.dropped,
    "mask-inverted": masks.inverted,
    "mask-withheld": masks.withheld,
    "masked-mean": masks.plain_mean,
    "position": masks.position,
    "precision": numerics.precision,
    "normalisation": numerics.normalisation,
    "clamp": numerics.clamp,
    "epsilon": numerics.epsilon,
    "max-subtraction": numerics.max_subtraction,
    "difference": numerics.difference,
    "softmax": numerics.softmax,
    "detach-added": gradients.detach_added,
    "detach-removed": gradients.detach_removed,
    "mode": gradients.mode,
    "no-grad": gradients.no_grad,
    "update": gradients.update,
    "requires-grad": gradients.requires_grad,
    "default": arguments.default,
    "loss-reduction": arguments.loss_reduction,
    "ignore-index": arguments.ignore_index,
}


def rewrites(source: str) -> Iterator[tuple[str, Rewrite]]:
    """Each operator's name with each change that it makes to `source`, which has LF line ends."""
    code = TensorCode(source)
    for node in code.nodes:
        for name, operator in OPERATORS.items():
            for rewrite in operator(code, node):
                if source[rewrite.start : rewrite.end] != rewrite.text:
                    yield name, rewrite
