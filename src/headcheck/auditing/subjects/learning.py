"""Learn from a run's real steps how its model is called, so that the model's own checks can be made."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.check import LoadCall, Result, Skip
from headcheck.auditing.options import AuditOptions
from headcheck.auditing.standalone.calling import is_a, is_stock
from headcheck.auditing.standalone.documents import pad_among
from headcheck.auditing.standalone.watching.trace import Forward, Trace, tensors_of
from headcheck.auditing.subjects.arguments import Argument, Purpose, parameters, repr_dict
from headcheck.auditing.subjects.checkpoints import Loaded
from headcheck.auditing.subjects.kinds import kind_of
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import model_in_run, trace_of_run
from headcheck.support.errors import HeadcheckError

_BY_ROLE = {
    Purpose.LABELS: "labels",
    Purpose.STARTS: "starts",
    Purpose.ENDS: "ends",
    Purpose.TYPES: "types",
    Purpose.LENGTHS: "lengths",
}
# By the values at a real token and at a pad.
_MASKS = {"1, 0": "mask", "True, False": "mask.bool()", "False, True": "pads", "0, 1": "pads.long()"}
_EARLIER = "torch.ones(ids.shape[1], ids.shape[1]).to(ids).tril() > 0"
_POSITIONS = "(mask.cumsum(1) - 1).clamp(min=0)"
_OF_PADDING = ("pad-id", "pad-eos", "nan-padding")


def _is_ids(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_floating_point() and bool(tensor.numel() and tensor.max() > 1)


def _where(condition: str, yes: Tensor, no: Tensor) -> str:
    return f"torch.where({condition}, {yes.item()}, {no.item()})".replace("inf", "torch.inf")


class _Step:
    """One real call of the model, spelled with the audit's own inputs."""

    def __init__(self, forward: Forward, turned: bool) -> None:
        assert forward.arguments is not None
        self.forward, (self.args, self.kwargs) = forward, forward.arguments
        self.given = next(filter(_is_ids, tensors_of([self.kwargs.get("input_ids"), self.args, self.kwargs])))
        width = self.given.shape[1]
        batch_size = getattr(forward.sweep and forward.sweep.loader, "batch_size", None)
        looks_turned = len(self.given) != width and width in (batch_size, *forward.shape[:1])
        self.turned = turned or (looks_turned and not self._rows_come_first())
        self.ids = self.given.T if self.turned else self.given
        masks = (self._real(t) for t in tensors_of([self.args, self.kwargs]) if t is not self.given)
        self.real = next((real for real in masks if real is not None and not real.all()), None)

    def _rows_come_first(self) -> bool:
        """Whether other ids at the first index leave the outputs at all others as they are."""
        outputs, first = [], self.given[0].clone()
        try:
            outputs.append(self.forward.replayed())
            self.given[0] = self.given[-1]
            outputs.append(self.forward.replayed())
        finally:
            self.given[0] = first
        return outputs[0].shape[:1] == self.given.shape[:1] and torch.equal(outputs[0][1:], outputs[1][1:])

    @property
    def counts_positions(self) -> bool:
        """Whether the step gives positions that leave the padding out."""
        positions, real = self.kwargs.get("position_ids"), self.real
        if real is None or positions is None or positions.shape != real.shape:
            return False
        return torch.equal(positions[real], (real.cumsum(1) - 1)[real])

    def _real(self, tensor: Tensor) -> Tensor | None:
        """The real positions, if this is a mask of padding in either sense: the pads all have one id."""
        sizes = [size for size in tensor.shape if size > 1]
        if sizes != [size for size in self.ids.shape if size > 1] or len(torch.unique(tensor)) > 2:
            return None
        flat = tensor.reshape(self.ids.shape)
        sides = [flat == value for value in torch.unique(flat) if (flat == value).any(1).all()]
        return next((real for real in sides if len(torch.unique(self.ids[~real])) <= 1), None)

    def _tensor(self, tensor: Tensor, name: str) -> str:
        role, turn = Argument(name).role, ".T" if self.turned else ""
        if tensor is self.given:
            return f"ids{turn}"
        if role in _BY_ROLE:
            return _BY_ROLE[role] + (turn if tensor.ndim == 2 else "")
        if tensor is self.kwargs.get("position_ids") and self.counts_positions:
            return _POSITIONS
        is_square = tensor.shape == (self.ids.shape[1],) * 2
        if is_square and torch.equal(tensor == tensor[0, 0], torch.ones_like(tensor).tril() != 0):
            return _where(_EARLIER, tensor[0, 0], tensor[0, -1])
        if (real := self._real(tensor)) is not None:
            flat = tensor.reshape(real.shape)
            kept = flat[real][0]
            padded = (kept == 0).to(kept) if real.all() else flat[~real][0]
            mask = _MASKS.get(f"{kept.item()}, {padded.item()}") or _where("mask > 0", kept, padded)
            return mask + (f"[:, {'None, ' * (tensor.ndim - 2)}:]" if tensor.ndim > 2 else "")
        raise Skip(f"what the model's argument `{name}` holds could not be told from a real step")

    def _value(self, value: Any, name: str) -> str:
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if isinstance(value, Mapping):
            entries = {key: self._tensor(t, str(key)) for key, t in value.items() if torch.is_tensor(t)}
            return repr_dict(entries) if isinstance(value, dict) else f"Fields({repr_dict(entries)})"
        if isinstance(value, tuple | list) and tensors_of(value):
            return f"({''.join(f'{self._value(part, name)}, ' for part in value)})"
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        raise Skip(f"the model's argument `{name}` is a {type(value).__name__}, which the audit cannot make")

    def expression(self) -> str:
        """The call. What cannot be made is left out if it has a default, and is no mask."""
        known = parameters(self.forward.module)
        names = [*(p.name for p in known), *["argument"] * len(self.args)]
        needed = {p.name for p in known if p.default is p.empty}
        parts = []
        for i, (name, value) in enumerate([*zip(names, self.args, strict=False), *self.kwargs.items()]):
            try:
                text = self._value(value, name)
            except Skip:
                if name in needed or "mask" in name or any(map(_is_ids, tensors_of(value))):
                    raise
                text = "None"
            if i < len(self.args):
                parts.append(text)
            elif text != "None" or name in needed:
                parts.append(f"{name}={text}")
        return f"model({', '.join(parts)})"


def _steps(run: Run, trace: Trace) -> list[_Step]:
    """The calls that trained on token ids, those with a mask of padding first."""
    turned = any(one.targets and one.targets.turned for one in trace.backwards)
    calls = [one for one in trace.forwards if one.learns and any(map(_is_ids, tensors_of(one.arguments)))]
    with run.attempting():
        steps = [_Step(one, turned) for one in calls]
    return sorted(steps, key=lambda step: step.real is None)


def _calls(run: Run, steps: list[_Step], predicts_tokens: bool) -> list[list[str]]:
    """What to state as `--call`, the likeliest first. An empty one leaves it to the library's convention."""
    own = [step for step in steps if type(step.forward.module) is type(run.model)]
    has_convention = is_stock(run.model) or is_a(run.model, "transformers", "PreTrainedModel")
    if not own or (has_convention and not own[0].counts_positions):
        return [[]]
    call = own[0].expression()
    if "labels" not in call:
        return [[call]]
    label = r"\b(labels|starts|ends)\b(?![=\'])"
    without = [re.sub(rf"{label}(\.T)?", "None", call), re.sub(label, "ids", call)]
    return [[forward, call] for forward in without[: 2 if predicts_tokens else 1]]


def trained_model(run: Run, options: AuditOptions) -> tuple[Model, dict[str, Result]]:
    """The run's model as a subject, and the results of the checks that have nothing to ask of it here."""
    run.need_room()
    with run.attempting():
        trace = trace_of_run(run)
    if not (steps := _steps(run, trace)):
        raise Skip("it was not seen to be given token ids")
    shifted = any(one.targets and one.targets.shift == 1 and one.targets.is_first for one in trace.backwards)
    real, side = steps[0].real, None
    if real is not None:
        side = "right" if real[:, 0].all() else "left"
    file = run.recipe.arguments if run.recipe else {}
    loaded = Loaded(run.model, run.name, run.tokenizer)
    if file:
        loaded.recipe = LoadCall(model_in_run, file | {"shrink": run.shrink})
    problem = "it gives no output for each row or token"
    for calls in _calls(run, steps, any(one.targets for one in trace.backwards)):
        stated = {"call": calls, "padding_side": side, "kind": "causal-lm" if shifted else None}
        try:
            model = Model(loaded, replace(options, **stated), None, kind_of)  # type: ignore[arg-type]
            if model.convention.batched and model.kind:
                break
        except HeadcheckError as error:
            problem = str(error).removeprefix(f"{run.name}: ")
            problem = re.sub(" (State the call|Say which with).*", "", problem)
    else:
        raise Skip(problem)
    if not model.vocabulary.states_length:  # a wider batch than the run's may be past a limit of the model's
        model.vocabulary.max_length = max(model.length, *(step.ids.shape[1] for step in steps))
    model.unpadded = real is None and pad_among([step.ids for step in steps]) is None
    reasons = dict.fromkeys(("fresh-head", "preference"), "it needs --data, in an audit of the model")
    if not getattr(run.model, "name_or_path", ""):
        reasons["checkpoint"] = "the model is not a checkpoint's"
    masked = [step.ids[step.real] for step in steps if step.real is not None]
    if not any(model.vocabulary.eos_id in ids.tolist() for ids in masked):
        reasons["pad-eos"] = "no real token of the run is the end-of-text token"
    if model.unpadded:
        reasons |= dict.fromkeys(_OF_PADDING, "no batch of the run is padded")
    model.overruled = ("loss-is-sum", "loss-not-mean")  # the run may divide the loss for itself
    if shifted:
        model.overruled += ("labels-not-shifted", "labels-misaligned")
    return model, {name: Result(skipped=reason, applies=False) for name, reason in reasons.items()}
