"""Which expressions are tensors, masks or indices, judged from imports, annotations and use.

Python gives no types, so these are guesses. A wrong guess costs one useless mutant, never a wrong verdict.
"""

import ast
import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from headcheck.mutants.operators.source import Function, Source, keyword, last_name, number, parameters


def words(text: str) -> frozenset[str]:
    """A set of names, from one string."""
    return frozenset(text.split())


# Attributes that give a tensor away wherever they stand, and those that do so once a library is imported.
_TELLING = words(
    "argmax argmin astype clamp clamp_min contiguous cumsum detach log_softmax logsumexp masked_fill ndim "
    "numel requires_grad softmax squeeze unflatten unsqueeze"
)
_SUGGESTIVE = words(
    "T all any clip device double dtype float long max mean min norm permute reshape shape std sum to "
    "tolist transpose view"
)
_NOT_TENSORS = words(
    "Generator default_rng device dim dtype equal finfo iinfo inf is_tensor item manual_seed ndim no_grad "
    "numel pi promote_types shape size tolist"
)
_TAKE_TENSORS = words(
    "abs argmax concatenate cross_entropy exp log log_softmax logsigmoid matmul mean norm normalize "
    "ones_like sigmoid softmax softplus sum tanh where zeros_like"
)
_GIVE_MASKS = words("bool eq ge gt isfinite isin isnan le logical_and logical_not logical_or lt ne tril triu")
_GIVE_INDICES = words("arange argmax argmin argsort int long nonzero randint randperm searchsorted")
_KEEP_VALUES = words(
    "clone contiguous cpu expand expand_as flatten float int long reshape squeeze to type_as unsqueeze view "
    "astype double"
)
_TENSOR_TYPE = re.compile(r"Tensor|ndarray|NDArray|ArrayLike")
_PLAIN_TYPE = re.compile(r"(int|float|bool|str|bytes|list|dict|set|tuple)\b(?!.*(Tensor|ndarray|NDArray))")
_MASK_NAME = re.compile(r"(^|_)masks?($|_)", re.IGNORECASE)
_INDEX_NAME = re.compile(
    r"(^|_)(ids?|idx|index|indices|labels?|targets?|lengths?|lens|counts?|positions?)$", re.IGNORECASE
)
_DEPTH = 6  # how many assignments a guess is followed through


class TensorCode(Source):
    """A module, with what can be told about its tensors."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.imports: dict[str, str] = {}  # local name -> dotted name, within torch, NumPy and SciPy
        self._bindings: dict[tuple[ast.AST, str], list[ast.Name]] = defaultdict(list)
        self._loads: dict[tuple[ast.AST, str], list[ast.Name]] = defaultdict(list)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    self.imports[alias.asname or top] = alias.name if alias.asname else top
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                self.imports |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
            elif isinstance(node, ast.Name):
                table = self._loads if isinstance(node.ctx, ast.Load) else self._bindings
                table[self.scope(node), node.id].append(node)
        self.imports = {
            name: full
            for name, full in self.imports.items()
            if full.partition(".")[0] in ("torch", "numpy", "scipy")
        }
        self.libraries = {full.partition(".")[0] for full in self.imports.values()}
        self.functions = {node.name: node for node in self.tree.body if isinstance(node, Function)}
        self._tensor_scopes: dict[ast.AST, bool] = {}
        self._assignments = cache(self._in_order)
        self._ever_used_as_tensor = cache(
            lambda key: any(map(self._used_as_tensor, self._loads.get(key, ())))
        )
        self.is_tensor, self.is_mask = cache(self._is_tensor), cache(self._is_mask)
        self.is_discrete, self.core = cache(self._is_discrete), cache(self._core)
        # Each guess follows assignments backwards. Made in source order, none has far to go.
        assigned = [node.value for node in self.nodes if isinstance(node, ast.Assign)]
        for guess in (self.is_tensor, self.is_mask, self.is_discrete, self.core):
            for value in sorted(assigned, key=self.span):
                guess(value)

    # Libraries

    def dotted(self, node: ast.AST) -> str:
        """`torch.nn.functional.gelu` for `F.gelu`; empty for what is not a name within a library."""
        if isinstance(node, ast.Attribute):
            owner = self.dotted(node.value)
            return owner and f"{owner}.{node.attr}"
        return self.imports.get(node.id, "") if isinstance(node, ast.Name) else ""

    def alias(self, module: str) -> str | None:
        """The name under which the module imports a library, such as `np`."""
        return next((name for name, full in self.imports.items() if full == module), None)

    def operation(self, node: ast.AST, names: frozenset[str]) -> tuple[ast.expr, list[ast.expr]] | None:
        """The tensor and the other positional arguments of `x.name(...)` or `library.name(x, ...)`."""
        if not isinstance(node, ast.Call) or last_name(node) not in names:
            return None
        if any(isinstance(argument, ast.Starred) for argument in node.args):
            return None
        if self.dotted(node.func):
            return (node.args[0], node.args[1:]) if node.args else None
        if isinstance(node.func, ast.Attribute) and self.is_tensor(node.func.value):
            return node.func.value, node.args
        return None

    def library(self, node: ast.expr) -> str | None:
        """Whether it is of "torch" or of "numpy", where the expression or the module leaves no doubt."""
        for part in self.history(node):
            if isinstance(part, ast.Call):
                if full := self.dotted(part.func):
                    return "torch" if full.startswith("torch") else "numpy"
                if given := keyword(part, "dim", "keepdim", "axis", "keepdims"):
                    return "torch" if given.arg in ("dim", "keepdim") else "numpy"
                if self.calls_submodule(part):
                    return "torch"
            declared = self._annotation(part)
            if _TENSOR_TYPE.search(declared):
                return "torch" if "Tensor" in declared else "numpy"
        if self.libraries == {"torch"}:
            return "torch"
        return "numpy" if self.libraries and "torch" not in self.libraries else None

    def calls_submodule(self, node: ast.AST) -> bool:
        """`self.layer(x)` within a torch module's `forward`."""
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self")), args=[_, *_]):
                return "torch" in self.libraries and getattr(self.scope(node), "name", "") == "forward"
        return False

    # Local data flow

    def rebound(self, name: ast.Name) -> bool:
        """Whether the function assigns to this name anywhere."""
        return bool(self._bindings.get((self.scope(name), name.id)))

    def _in_order(
        self, scope: ast.AST, name: str
    ) -> tuple[list[int], list[ast.Assign | ast.AnnAssign | None]]:
        """A name's bindings, each with the first offset from which it, or a later one, has taken effect."""
        targets = sorted(self._bindings.get((scope, name), ()), key=self.span)
        parents = [self.parents[target] for target in targets]
        plain = [parent if isinstance(parent, ast.Assign | ast.AnnAssign) else None for parent in parents]
        ends = [self.span(statement or target)[1] for statement, target in zip(plain, targets, strict=True)]
        return list(itertools.accumulate(reversed(ends), min))[::-1], plain

    def assignment(self, name: ast.Name) -> ast.Assign | ast.AnnAssign | None:
        """The last statement before this use that gives the name a value of its own."""
        ends, statements = self._assignments(self.scope(name), name.id)
        index = bisect.bisect_right(ends, self.span(name)[0])
        return statements[index - 1] if index else None

    def value(self, node: ast.expr) -> ast.expr:
        """What a name was last assigned; any other expression is its own value."""
        while isinstance(node, ast.Name) and (statement := self.assignment(node)) and statement.value:
            node = statement.value
        return node

    def inner(self, node: ast.expr) -> ast.expr | None:
        """`x` for `x[:, None]`, `x.float()`, `x.unsqueeze(1)` and others that keep the values."""
        match node:
            case ast.Subscript(value=value, slice=index) if only_new_axes(index):
                return value
            case ast.Call(func=ast.Attribute(value=value, attr=name)) if name in _KEEP_VALUES:
                return None if self.dotted(value) else value
        return None

    def _core(self, node: ast.expr) -> ast.expr:
        """The expression that computed these values, through names, casts and reshapes."""
        node = self.value(node)
        return self.core(inner) if (inner := self.inner(node)) else node

    def history(self, node: ast.expr, depth: int = _DEPTH) -> Iterator[ast.expr]:
        """The parts of an expression, then those of the assignments that it reads, nearest first."""
        seen: set[ast.AST] = set()
        level = [node]
        for _ in range(depth):
            parts = [p for root in level for p in ast.walk(root) if isinstance(p, ast.expr) and p not in seen]
            seen.update(parts)
            yield from parts
            statements = (self.assignment(part) for part in parts if isinstance(part, ast.Name))
            level = list(dict.fromkeys(s.value for s in statements if s and s.value))

    def _annotation(self, node: ast.expr) -> str:
        """The declared type of a name, or of what a function of this module returns."""
        declared = None
        if isinstance(node, ast.Name):
            scope, statement = self.scope(node), self.assignment(node)
            if isinstance(statement, ast.AnnAssign):
                declared = statement.annotation
            elif not statement and isinstance(scope, Function):
                declared = next((p.annotation for p in parameters(scope) if p.arg == node.id), None)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            declared = self.functions[node.func.id].returns if node.func.id in self.functions else None
        return ast.unparse(declared) if declared else ""

    # Guesses

    def _used_as_tensor(self, node: ast.expr) -> bool:
        match self.parents.get(node):
            case ast.Attribute(attr=name) as attribute:
                call = self.parents[attribute]
                has_axis = (
                    isinstance(call, ast.Call) and call.func is attribute and keyword(call, "dim", "axis")
                )
                return name in _TELLING or (name in _SUGGESTIVE and bool(self.libraries or has_axis))
            case ast.BinOp(op=ast.MatMult()):
                return bool(self.libraries)
            case ast.Subscript(value=value, slice=ast.Tuple(elts=indices)) if value is node:
                return any(isinstance(index, ast.Slice) for index in indices)
            case ast.Call(args=[first, *_]) as call if first is node:
                return bool(self.dotted(call.func)) and last_name(call) in _TAKE_TENSORS
        return False

    def _is_tensor(self, node: ast.expr) -> bool:
        """Whether the expression is likely a tensor or an array."""
        if self.dotted(node):
            return False
        declared = self._annotation(node)
        if _PLAIN_TYPE.match(declared) or isinstance(node, ast.Constant):
            return False
        if _TENSOR_TYPE.search(declared) or self._used_as_tensor(node):
            return True
        match node:
            case ast.Name(id=name):
                statement = self.assignment(node)
                if statement and statement.value and self.is_tensor(statement.value):
                    return True
                return self._ever_used_as_tensor((self.scope(node), name))
            case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
                identity = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
                return not identity and (self.is_tensor(left) or self.is_tensor(right))
            case ast.UnaryOp(op=ast.USub() | ast.Invert(), operand=part) | ast.IfExp(body=part):
                return self.is_tensor(part)
            case ast.Subscript(value=value):
                return self.is_tensor(value)
            case ast.Attribute(value=value, attr=name):
                return name in ("T", "mT", "values", "data", "grad") and self.is_tensor(value)
            case ast.Call(func=function) if last_name(node) not in _NOT_TENSORS:
                if self.dotted(function):
                    return not last_name(node)[0].isupper()
                owner = function.value if isinstance(function, ast.Attribute) else None
                return self.calls_submodule(node) or bool(owner and self.is_tensor(owner))
        return False

    def in_tensor_code(self, node: ast.AST) -> bool:
        """Whether the function around `node` names a tensor library or handles a tensor."""
        scope = self.scope(node)
        if scope not in self._tensor_scopes:
            parts = (part for part in ast.walk(scope) if isinstance(part, ast.expr))
            self._tensor_scopes[scope] = any(self.dotted(part) or self.is_tensor(part) for part in parts)
        return self._tensor_scopes[scope]

    def _is_mask(self, node: ast.expr) -> bool:
        """Whether the expression is likely a mask, by its name or by what made it."""
        if isinstance(node, ast.Name | ast.Attribute) and _MASK_NAME.search(last_name(node)):
            scalar = _PLAIN_TYPE.match(self._annotation(node)) or number(self.value(node)) is not None
            setting = re.search(r"^[A-Z_]+$|_(id|token|value|prob|ratio|rate)$", last_name(node))
            return not scalar and not setting and self.in_tensor_code(node)
        if isinstance(node, ast.Name):
            statement = self.assignment(node)
            return bool(statement and statement.value and self.is_mask(statement.value))
        if inner := self.inner(node):
            return self.is_mask(inner)
        match node:
            case ast.Compare():
                return self.is_tensor(node)
            case ast.UnaryOp(op=ast.Invert(), operand=part) | ast.Subscript(value=part):
                return self.is_mask(part)
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr(), left=left, right=right):
                return self.is_mask(left) or self.is_mask(right)
            case ast.Call() if last_name(node) in ("any", "all"):
                return bool(keyword(node, "dim", "axis"))
        return self.operation(node, _GIVE_MASKS) is not None

    def _is_discrete(self, node: ast.expr) -> bool:
        """A mask, a count, an index or a label: nothing to round, and no gradient to cut."""
        if self.is_mask(node) or number(node) is not None:
            return True
        if isinstance(node, ast.Name | ast.Attribute) and _INDEX_NAME.search(last_name(node)):
            return True
        match self.value(node):
            case ast.Call() as call if last_name(call) in _GIVE_INDICES:
                return True
            case ast.Call(func=ast.Attribute(value=part)) | ast.Subscript(value=part):
                return self.is_discrete(part)
            case ast.BinOp(left=left, right=right) | ast.IfExp(body=left, orelse=right):
                return self.is_discrete(left) and self.is_discrete(right)
        return False


def only_new_axes(index: ast.expr) -> bool:
    """An index such as `[:, None]`, which adds axes and selects nothing."""
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    texts = [ast.unparse(part).rpartition("np.")[2] for part in parts]
    return set(texts) <= {":", "...", "None", "newaxis"} and not set(texts) <= {":", "..."}
