"""Mistakes of arithmetic: lost precision, a missing safeguard, a sign."""

import ast
import re
from collections.abc import Iterator

from headcheck.mutants.operators.source import Rewrite, keyword, last_name, number
from headcheck.mutants.operators.tensors import TensorCode, words

_LOWER_DTYPE = {"float64": "float32", "double": "float32", "float32": "float16", "float": "float16"}
_LOWER_CAST = {"double": "float", "float": "half"}
_SCALES = words("amax max norm sqrt std sum vector_norm")
_CLAMPS = words("clamp clamp_ clamp_max clamp_min clamp_min_ clip nan_to_num")
_EVEN = words("abs absolute fabs norm square vector_norm")
_NORMALISER = re.compile(r"normali[sz]e|standardi[sz]e|(^|_)(layer|batch|group|rms|l2)_?norm$", re.IGNORECASE)
_NORM_LAYER = re.compile(r"(^|_)(norm|ln|bn)(_?\d+|_f)?$")
_EPSILON = re.compile(r"(^|_)(eps|epsilon|tiny)$", re.IGNORECASE)
_SOFTMAX = {"softmax": "log_softmax", "Softmax": "LogSoftmax"}
_SOFTMAX |= {log: plain for plain, log in _SOFTMAX.items()}


def precision(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """float64 becomes float32 and float32 float16: in a dtype, in a cast, and on the way out to a list."""
    match node:
        case ast.Attribute(attr=name) if name in _LOWER_DTYPE and code.dotted(node):
            yield code.rename(node, _LOWER_DTYPE[name])
        case ast.Call(func=ast.Attribute(value=tensor, attr=name) as method, args=[]) if code.is_tensor(
            tensor
        ):
            if code.is_discrete(tensor):
                return
            if name in _LOWER_CAST:
                yield code.rename(method, _LOWER_CAST[name])
            elif name == "tolist" and code.library(tensor) == "torch":
                yield code.rename(method, "half().tolist")
            elif name == "tolist" and (numpy := code.alias("numpy")):
                yield code.replace(tensor, f"{numpy}.float32({code.text(tensor)})")
    if isinstance(node, ast.Call) and code.in_tensor_code(node):
        dtype = node.args[0] if last_name(node) == "astype" and node.args else None
        if given := keyword(node, "dtype"):
            dtype = given.value
        match dtype:
            case ast.Name(id="float") | ast.Constant(value="float64") if code.library(node) != "torch":
                yield code.replace(dtype, '"float32"')
            case ast.Constant(value="float32"):
                yield code.replace(dtype, '"float16"')


def _is_scale(code: TensorCode, node: ast.expr) -> bool:
    """A norm, a deviation, a total or a largest value, with or without a safeguard against zero."""
    core = code.core(node)
    if isinstance(core, ast.BinOp) and isinstance(core.op, ast.Add):
        return _is_scale(code, core.left)
    if found := code.operation(core, _CLAMPS | {"maximum"}):
        return _is_scale(code, found[0])
    return isinstance(core, ast.Call) and last_name(core) in _SCALES


def _normalises(code: TensorCode, call: ast.Call) -> bool:
    """By its name, or because it is a function of this module, of one argument, that divides by a norm."""
    name = last_name(call)
    if isinstance(call.func, ast.Name) and name in code.functions and len(call.args) == 1:
        divisions = (n for n in ast.walk(code.functions[name]) if isinstance(n, ast.BinOp))
        norms = words("norm std vector_norm")
        if any(isinstance(n.op, ast.Div) and last_name(code.core(n.right)) in norms for n in divisions):
            return True
    if code.dotted(call.func):
        return bool(_NORMALISER.search(name)) and name.islower()
    if isinstance(call.func, ast.Attribute) and code.is_tensor(call.func.value):
        return False
    layer = _NORM_LAYER.search(name) and "torch" in code.libraries and isinstance(call.func, ast.Attribute)
    return bool(layer or (_NORMALISER.search(name) and code.is_tensor(call.args[0])))


def normalisation(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`normalize(x)`, `self.norm(x)` and `x / norm(x)` become `x`."""
    match node:
        case ast.Call(args=[tensor, *_]) if not isinstance(tensor, ast.Starred) and _normalises(code, node):
            yield code.keep_only(node, tensor)
        case ast.BinOp(op=ast.Div(), left=left, right=right) if code.is_tensor(node) and _is_scale(
            code, right
        ):
            if number(left) is None:
                yield code.keep_only(node, left)
        case ast.AugAssign(op=ast.Div(), value=scale) if code.is_tensor(scale) and _is_scale(code, scale):
            yield code.replace(node, "pass")


def clamp(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`clamp`, `clip`, `nan_to_num`, a `maximum` with a constant, and gradient clipping are left out."""
    if not isinstance(node, ast.Call):
        return
    if found := code.operation(node, _CLAMPS):
        yield code.keep_only(node, found[0])
    elif (found := code.operation(node, words("maximum minimum"))) and found[1]:
        for kept, bound in ((found[0], found[1][0]), (found[1][0], found[0])):
            if number(bound) is not None or _is_epsilon(code, bound):
                yield code.keep_only(node, kept)
    elif last_name(node).startswith("clip_grad_") and isinstance(code.parents[node], ast.Expr):
        yield code.replace(node, "pass")


def _is_epsilon(code: TensorCode, node: ast.expr) -> bool:
    value = number(code.value(node))
    return bool(_EPSILON.search(last_name(node))) or (value is not None and 0 < value <= 1e-4)


def epsilon(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`x + eps` becomes `x`, and an epsilon given to torch or NumPy becomes 0."""
    match node:
        case ast.BinOp(op=ast.Add() | ast.Sub(), left=left, right=right) if code.in_tensor_code(node):
            if _is_epsilon(code, right):
                yield code.keep_only(node, left)
            elif _is_epsilon(code, left) and isinstance(node.op, ast.Add):
                yield code.keep_only(node, right)
        case ast.Call() if code.dotted(node.func):
            named = [argument for argument in node.args if _EPSILON.search(last_name(argument))]
            for value in named + [given.value for given in node.keywords if given.arg == "eps"]:
                yield code.replace(value, "0.0")


def subtracts_own_max(code: TensorCode, node: ast.AST) -> bool:
    """Whether this is `x - x.max()` or `x -= x.max()`, in any spelling."""
    match node:
        case ast.BinOp(op=ast.Sub(), left=x, right=top) | ast.AugAssign(op=ast.Sub(), target=x, value=top):
            core = code.core(top)
            while isinstance(core, ast.Attribute | ast.Subscript) or last_name(core) == "detach":
                match core:  # .values, [0] and .detach()
                    case (
                        ast.Attribute(value=v)
                        | ast.Subscript(value=v)
                        | ast.Call(func=ast.Attribute(value=v))
                    ):
                        core = v
                    case _:
                        break
            found = code.operation(core, words("amax max"))
            return found is not None and code.text(found[0]) == code.text(x)
    return False


def max_subtraction(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`x - x.max()`, which keeps `exp` from overflowing, becomes `x`."""
    if isinstance(node, ast.BinOp) and subtracts_own_max(code, node):
        yield code.keep_only(node, node.left)
    elif isinstance(node, ast.AugAssign) and subtracts_own_max(code, node):
        yield code.replace(node, "pass")


def difference(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """`a - b` becomes `b - a`, unless it is squared or its sign is dropped at once."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) and code.is_tensor(node)):
        return
    parent = code.parents[node]
    squared = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Pow) and number(parent.right) == 2
    match code.parents[parent]:
        case ast.Call(func=ast.Attribute(attr="pow") as method, args=[power]) if method is parent:
            squared = number(power) == 2
    if not squared and last_name(parent) not in _EVEN:
        yield code.replace(node, f"{code.operand(node.right)} - {code.operand(node.left)}")


def softmax(code: TensorCode, node: ast.AST) -> Iterator[Rewrite]:
    """Softmax and log-softmax change places, unless only the argmax is read."""
    match node:
        case ast.Call(func=ast.Attribute(attr=name) as function) if name in _SOFTMAX:
            known = code.dotted(function) or (
                code.is_tensor(function.value) and last_name(function.value) != "self"
            )
            if known and last_name(code.parents[node]) not in ("argmax", "argmin"):
                yield code.rename(function, _SOFTMAX[name])
        case ast.Call(func=ast.Name() as function) if last_name(function) in _SOFTMAX and code.dotted(
            function
        ):
            module, _, name = code.dotted(function).rpartition(".")
            if name in _SOFTMAX:
                yield code.replace(function, f'__import__("{module}", fromlist=["_"]).{_SOFTMAX[name]}')
