"""What trains: the head, the adapters, and nothing that is frozen."""

import re
from typing import Any

from headcheck.auditing.findings import Evidence, Finding, Inapplicable, Outcome, Skip
from headcheck.auditing.kinds import LANGUAGE_MODELS, kind_of
from headcheck.auditing.losses.labels import labels_of
from headcheck.auditing.portable import stepping
from headcheck.auditing.portable.calling import Batch
from headcheck.auditing.results import Safety
from headcheck.auditing.subject import Subject, once
from headcheck.support.names import listed

# Parts that a sound model may leave unused on a given input.
_OPTIONAL = re.compile(r"pooler|expert|lm_head|(^|\.)cls\.|_global|entity")


def _trainable(s: Subject) -> list[str]:
    """The trainable parameters, if the model is meant for training."""
    if s.is_function or s.takes_texts:
        raise Skip("a function has no parameters of its own: audit its module")
    names = [name for name, p in s.model.named_parameters() if p.requires_grad]
    configs = [c for m in s.model.modules() for c in (vars(m).get("peft_config") or {}).values()]
    if configs and all(c.inference_mode for c in configs) and not set(names) & set(s.adapters):
        raise Inapplicable("the adapter is loaded for inference, and so frozen by design")
    if not names and not configs:
        raise Inapplicable("every parameter is frozen, as for inference")
    return names


@once
def _batch(s: Subject) -> Batch:
    """A batch to train on: padded if that is safe, and labelled if the model has a loss."""
    words, batch = s.vocabulary, s.rows(s.length, 2 if s.convention.batched else 1)
    if s.facts.padding.get(s.side) is Safety.SAFE and s.found.get("batch-company") == []:
        batch = words.batch([words.sized(s.length), words.sized(s.length - 2, 4)])
    try:
        return labels_of(s).add(batch, 1) if "ignore-index-counted" not in s.faults else batch
    except Skip:
        return batch


@once
def _fates(s: Subject) -> stepping.Fates:
    fates: stepping.Fates = s.meter.run(stepping.one_step, batch=_batch(s))
    for seed in (1, 2):  # layers may drop out
        if set(fates.no_gradient) & set(s.adapters):
            again = s.meter.run(stepping.one_step, batch=_batch(s), seed=seed).no_gradient
            fates = fates._replace(no_gradient=[name for name in fates.no_gradient if name in again])
    return fates


def _unchanged(s: Subject, fault: str, message: str, names: list[str], fails: bool = True) -> Finding:
    arguments: dict[str, Any] = {"batch": _batch(s), "names": names}
    found = Evidence(
        stepping.left_unchanged,
        dict(s.meter.call),
        arguments,
        dtype=s.dtype,
        got=names,
        expected=[],
        error=len(names),
    )
    finding = s.finding(fault, f"{message}: {listed(names)}.", found, fails)
    finding.counterexample["parameters"] = names
    return finding


def _weights(s: Subject, layer: str) -> list[str]:
    own = {id(p) for p in s.model.get_submodule(layer).parameters(recurse=False) if p.ndim > 1}
    return [name for name, p in s.model.named_parameters() if id(p) in own]


def frozen_head(s: Subject) -> Outcome:
    """The head trains if anything does."""
    trainable = _trainable(s)
    if kind_of(s) in LANGUAGE_MODELS:
        raise Inapplicable("a language model's head is pretrained, and may stay frozen")
    if kind_of(s) in ("embedding", "backbone") or not s.anatomy.own_head:
        raise Inapplicable("no head with weights of its own was found")
    weights = _weights(s, s.anatomy.head[0])
    if set(weights) & set(trainable):
        return f"{s.anatomy.head[0]} trains"
    message = (
        "Other parameters train, and the head does not" if trainable else "Nothing trains, not even the head"
    )
    return _unchanged(s, "frozen-head", message, weights)


def _dead_adapters(s: Subject, trainable: list[str]) -> list[str]:
    fates = _fates(s)
    own = [name for name in s.adapters if name in trainable]
    needed = [name for name in own if not _OPTIONAL.search(name)] or own
    dead = [name for name in needed if name in fates.no_gradient]
    head_is_zero = any(
        not s.model.get_parameter(w).any()
        for layer in s.anatomy.head
        for w in _weights(s, layer)
        if w not in own
    )
    if dead or head_is_zero or s.unfit:
        return dead
    # One factor starts at zero, which leaves the other without a gradient at first; both may not.
    layers: dict[str, list[str]] = {}
    for name in needed:
        layers.setdefault(re.split(r"lora|adapter", name, maxsplit=1)[0], []).append(name)
    still = [names for names in layers.values() if set(names) <= set(fates.zero_gradient)]
    zeros = [names for names in still if not any(s.model.get_parameter(name).any() for name in names)]
    return [name for names in (still if len(still) == len(layers) else zeros) for name in names]


def gradients(s: Subject) -> Outcome:
    """Gradients reach the adapters, the head and the backbone."""
    trainable, findings = _trainable(s), []
    if (found := s.meter.exact(stepping.unregistered, batch=s.sample)).wrong:
        message = f"Trainable layers run that are not among the model's parameters: {listed(found.got)}."
        findings.append(s.finding("unregistered-layer", message, found))
    if s.adapters and not set(s.adapters) & set(trainable):
        return [*findings, _unchanged(s, "frozen-adapters", "No adapter is trainable", s.adapters)]
    fates = _fates(s)
    if names := fates.not_finite:
        message = "The gradient is NaN or infinite"
        return [*findings, _unchanged(s, "gradient-not-finite", message, names, s.dtype != "float16")]
    if dead := _dead_adapters(s, trainable):
        findings.append(
            _unchanged(s, "adapters-without-gradient", "No gradient reaches these adapters", dead)
        )
    head = [
        w
        for layer in s.anatomy.head[:1]
        for w in _weights(s, layer)
        if w in trainable and w not in s.adapters
    ]
    cut = [name for name in head if name in fates.no_gradient + fates.zero_gradient]
    # Stray unused parameters are common. The backbone is cut off only if none of its weights gets one.
    in_head = {w for layer in s.anatomy.head for w in _weights(s, layer)}
    ran = [name for name in trainable if name.rpartition(".")[0] in s.anatomy.ran and name not in s.adapters]
    body = [
        n for n in ran if n not in in_head and s.model.get_parameter(n).ndim > 1 and not _OPTIONAL.search(n)
    ]
    if body and set(body) <= set(fates.no_gradient):
        cut += body
    if cut:
        findings.append(_unchanged(s, "gradient-cut", "No gradient reaches these trainable weights", cut))
    return (
        findings
        or f"they reach {len(trainable) - len(fates.no_gradient)} of {len(trainable)} trainable tensors"
    )


def sgd_step(s: Subject) -> Outcome:
    """One step of SGD changes what has a gradient, and nothing that is frozen."""
    trainable, fates = _trainable(s), _fates(s)
    if moved := [name for name in fates.changed if name not in trainable]:
        found = Evidence(
            stepping.frozen_but_changed,
            dict(s.meter.call),
            {"batch": _batch(s)},
            dtype=s.dtype,
            got=moved,
            expected=[],
            error=len(moved),
        )
        return s.finding(
            "frozen-weights-change", f"A training step changes frozen weights: {listed(moved)}.", found
        )
    if stuck := [
        f for f in s.found.get("gradients", []) if f.evidence.measurement is stepping.left_unchanged
    ]:
        raise Skip(f"the gradients are at fault ({stuck[0].fault})")
    if not fates.changed:
        if not trainable:
            raise Skip("nothing is trainable")
        return _unchanged(s, "gradient-cut", "A step of SGD changes no parameter", trainable)
    detail = f"changed {len(fates.changed)} of {len(trainable)} trainable tensors and no frozen one"
    detail += f"; {len(zero)} have a zero gradient for now" if (zero := fates.zero_gradient) else ""
    return detail + (f"; unused: {listed(unused, 2)}" if (unused := fates.no_gradient) else "")


def optimizer(s: Subject) -> Outcome:
    """The optimizer that a Lightning module configures holds every weight that gets a gradient."""
    if not callable(getattr(s.model, "configure_optimizers", None)):
        raise Inapplicable("the model does not configure an optimizer")
    learning = [name for name in _trainable(s) if name not in _fates(s).no_gradient]
    if not (absent := s.meter.exact(stepping.not_optimized, names=learning).got):
        return f"it holds all {len(learning)} tensors that get a gradient"
    # Leaving a backbone out is a way to freeze it, if a wasteful one.
    needed = [name for name in absent if name in s.adapters or name.rpartition(".")[0] in s.anatomy.head[:1]]
    found = s.meter.exact(stepping.not_optimized, names=absent)
    message = f"These weights get a gradient, and configure_optimizers leaves them out: {listed(absent)}."
    return s.finding("not-in-optimizer", message, found, bool(needed), parameters=absent)
