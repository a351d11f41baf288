"""Functions whose signature gives their shapes line: annotated ones, pools, and preference losses."""

import contextlib
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from headcheck.auditing.check import ModelError
from headcheck.auditing.options import AuditOptions, names_in
from headcheck.auditing.standalone.calling import FunctionModule
from headcheck.auditing.subjects.arguments import pair_role, parameters, takes_rewards, takes_states
from headcheck.auditing.subjects.calls import question
from headcheck.auditing.subjects.checkpoints import Loaded
from headcheck.auditing.subjects.functions import Function, read_line
from headcheck.oracles.pooling import POOLS
from headcheck.properties.strategies.lines import KINDS
from headcheck.properties.strategies.shapes import Draw
from headcheck.support.errors import UsageError, one_line

BETA, MARGIN = 0.3, 0.7
ROLES = ("chosen", "rejected", "margin", "reference_chosen", "reference_rejected")


def _hints(model: Any) -> dict[str, Any]:
    """A function's annotations, or those of a module's `forward`, without `Optional`."""
    function = model.function if isinstance(model, FunctionModule) else getattr(model, "forward", model)
    try:
        hints = typing.get_type_hints(getattr(function, "func", function))
    except Exception:  # some are strings that cannot be evaluated here
        hints = dict(getattr(function, "__annotations__", {}))
    for name, hint in hints.items():
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hints[name] = next(filter(_is_array, typing.get_args(hint)), hint)
    return hints


def _is_array(hint: Any) -> bool:
    return hasattr(hint, "dim_str") and hasattr(hint, "dtypes")


def _is_float(hint: Any) -> bool:
    return _is_array(hint) and "float32" in (hint.dtypes if isinstance(hint.dtypes, tuple) else ["float32"])


def is_annotated(model: Any) -> bool:
    """Whether jaxtyping's annotations say that it takes a tensor of floats."""
    has_floats = any(_is_float(hint) for name, hint in _hints(model).items() if name != "return")
    return has_floats and not takes_states(model) and not takes_rewards(model)


def _argument(slot: inspect.Parameter, hint: Any, answer: str, axes: Callable[[Any], str]) -> str:
    """A parameter's value in the line, or a question after "?", or nothing for its default."""
    if not _is_array(hint):
        is_needed = slot.default is slot.empty and slot.kind not in (slot.VAR_KEYWORD, slot.VAR_POSITIONAL)
        return answer or ("?a constant, or a tensor such as float[B 8]" if is_needed else "")
    if answer:
        return re.sub(rf"^({'|'.join(KINDS)})\b(?!\[)", lambda kind: kind[0] + axes(hint), answer)
    if "mask" in slot.name or "bool" in str(hint.dtypes):
        return "?mask, pads, mask.float() or the like"
    return f"float{axes(hint)}" if _is_float(hint) else "?ids<50, labels<C or lengths<T"


def annotated_line(name: str, model: Any, stated: str) -> str:
    """The line that annotations give. What is stated, such as "mask=pads, d_model=8", is what they do not."""
    hints, slots = _hints(model), parameters(model)
    inputs, _, outputs = stated.partition("->")
    before, *parts = re.split(r"(?:^|,)\s*(\w+)\s*=(?!=)", inputs)
    answers = {key: value.strip() for key, value in zip(parts[::2], parts[1::2], strict=True)}
    named = {word for hint in hints.values() for word in re.findall(r"\w+", getattr(hint, "dim_str", ""))}
    sizes = {slot.name for slot in slots if slot.name in named and hints.get(slot.name) is int}
    others = {slot.name for slot in slots} - sizes
    renamed = {key: value for key, value in answers.items() if key not in others}
    if unknown := before.strip() or next((key for key in renamed if key not in named), ""):
        raise UsageError(f"shapes: {unknown} is no parameter of {name}, and no axis of its annotations")

    def letter(word: re.Match[str]) -> str:
        is_batch = re.fullmatch(r"b|bs|batch(_?size|_dims?)?", word[0].lower())
        return renamed.get(word[0], "B" if is_batch else word[0])

    def axes(hint: Any, unnamed: str = "other") -> str:
        """jaxtyping's axes as ours. Any number of axes becomes one."""
        words = [word.rpartition("=")[2].lstrip("#*?") for word in hint.dim_str.replace("...", "any").split()]
        words = [unnamed if word.startswith("_") else word for word in words]
        return "[" + re.sub(r"[^\W\d]\w*", letter, " ".join(words)) + "]"

    values = {}
    for slot in slots:
        answer = re.sub(r"(?<=<)\w+", letter, answers.get(slot.name, ""))
        if slot.name in sizes:  # as `d_model: int` is, beside a tensor with that axis
            answer = re.sub(r"\w+", letter, slot.name)
        values[slot] = _argument(slot, hints.get(slot.name), answer, axes)
    asked = [f"{slot.name}={value[1:]}" for slot, value in values.items() if value.startswith("?")]
    result = hints.get("return")
    results = typing.get_args(result) if typing.get_origin(result) is tuple else [result]
    if not outputs and not any(map(_is_array, results)):
        asked.append("-> and its output, such as [B 8]")
    if asked:
        raise UsageError(f"{name}: its annotations do not say all. Give as its shapes: {'; '.join(asked)}")
    outputs = outputs or ", ".join(axes(one, "_") if _is_array(one) else "_" for one in results)
    passed = [v if s.kind is s.POSITIONAL_ONLY else f"{s.name}={v}" for s, v in values.items() if v]
    return f"{', '.join(passed)} -> {outputs}"


def line_of(name: str, model: Any, stated: str | None) -> str:
    """The line that is stated, or the one that annotations give if that has no tensor or no outputs."""
    inputs, arrow, _ = (stated or "").partition("->")
    if any(map(_is_array, _hints(model).values())) and not (arrow and "[" in inputs):
        return annotated_line(name, model, stated or "")
    if not stated:
        raise UsageError(f"{name}: give its shapes, as in 'float[B T 8], mask[B T] -> [B 8]'")
    return stated


class Pooling(Function):
    """A function that pools hidden states, with the width and the mask's dtype that suit it."""

    kind = "pooling"

    @property
    def reads(self) -> str:
        """What `Head.reads` gives for it."""
        return head.reads() if (head := self.head()) else "other"

    def lines(self) -> Iterator[list[str]]:
        """For each width that it may have, the line with each form of mask."""
        sizes = [m.in_features for m in self.model.modules() if isinstance(m, nn.Linear)]
        sizes += [p.shape[-1] for p in self.model.parameters() if p.ndim]
        for width in dict.fromkeys([*sizes[:3], 3, 384, 768]):
            forms = (".long()", "", ".float()")
            yield [f"float[B T {width}] as h, mask[B T] as mask{form} -> [B _]" for form in forms]

    def use(self, text: str) -> None:
        errors = []
        for lines in self.lines():
            flaws = {}  # `h[mask]` runs on integers too, with another meaning: take the form that suits it
            for line in lines:
                try:
                    super().use(line)
                except UsageError as error:
                    errors.append(error.__cause__ or error)
                    continue
                flaws[line] = 2
                with contextlib.suppress(ModelError):
                    found = self.compare(self.sample, self.call(self.sample).alone(0))
                    flaws[line] = (not found or found.wrong) + (self.reads not in POOLS)
            if flaws:
                return super().use(min(flaws, key=flaws.__getitem__))
        cause = one_line(errors[0])
        raise UsageError(f"{self.name}: cannot be called with h [B, T, d] and a mask [B, T] ({cause})")


def _by_role(target: Any, rewards: str) -> str:
    """The arguments by their names. `rewards` is appended to those values, to shape them."""
    values = []
    for p in parameters(target):
        role, plain = pair_role(p.name), isinstance(p.default, int | float) or "float" in str(p.annotation)
        if role == "beta" or (role == "margin" and plain):
            value = str(BETA if role == "beta" else MARGIN)
        elif role == "margin" or (role and (p.default is p.empty or p.default is None)):
            value = role if role == "margin" else role + rewards
        else:
            continue
        values.append(value if p.kind is inspect.Parameter.POSITIONAL_ONLY else f"{p.name}={value}")
    return ", ".join(values)


class PairLoss(Function):
    """A function of chosen and rejected values. `columns` says whether rewards are `[B, 1]`, if known."""

    kind = "pairwise-loss"

    def __init__(
        self, loaded: Loaded, options: AuditOptions, method: str = "", columns: bool | None = None
    ) -> None:
        model = loaded.model
        target, callee = (getattr(model, method), f"model.{method}") if method else (model, "model")
        shapes = {True: ["[:, None]"], False: [""], None: ["", "[:, None]"]}[columns]
        given = [_by_role(target, shape) for shape in shapes]
        if not takes_rewards(target):
            given = [f"chosen{shapes[0]}, rejected{shapes[0]}"]
        stated = [text for text in options.call if "chosen" in names_in(text)]
        self.calls = stated or [f"{callee}({arguments})" for arguments in given]
        self.lines: list[str] = []
        super().__init__(loaded, options, "")

    def use(self, text: str) -> None:
        if text:
            return super().use(text)
        errors = []
        for call in self.calls:
            for role in names_in(call) & set(ROLES):
                tensor = f"{'prob' if role == 'margin' else 'float'}[B] as {role}"
                call = re.sub(rf"(?<![\w.'\"])(?<!as ){role}\b(?!=)", tensor, call, count=1)
            try:
                self.edits = False
                self.line = read_line(f"{call} -> []")
                [result] = self.run(self.values(Draw(self.line, {"B": 2})), [], self.source())
            except ModelError as error:
                errors.append(f"{self.source()} raises {error}")
                continue
            part = "['loss']" if isinstance(result, dict) else ""
            part = "[0]" if isinstance(result, tuple) else part
            self.lines.append(f"{call}{part}.mean() -> []")
        if not self.lines:
            raise question(self.name, f"{errors[0]}.", ["model(chosen, rejected)"])
        super().use(self.lines[0])
