"""Read from a loss's autograd graph how it is computed and which tokens it asks for, wherever its code is."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LOSS_NODES = r"(NllLoss(2D)?|BinaryCrossEntropy(WithLogits)?|MseLoss|SmoothL1Loss|HuberLoss)Backward\d"
ARITHMETIC = r"(Add|Mul|Div|Sum|Mean|Stack|ToCopy|Clone)Backward\d"
RESHAPING = r"(\w*View|Reshape\w*|Slice|Select|Index|\w*[Ss]queeze|Transpose|Permute|ToCopy|Clone)Backward\d"
SHIFTS = (1, 0, 2, -1)  # how far ahead of a position its target may stand, the right one first


@dataclass
class Term:
    """One of torch's loss functions within a loss."""

    chain: list[str]  # its operation, and the two that made its input, as in NllLoss, LogSoftmax, Addmm
    items: int = 0  # how many it counts
    ignored: int = 0
    share: float = 0.0  # what the mean over those items is multiplied by


def term_of(node: Any) -> Term:
    """The term of a loss node. Its share is filled in by the backward pass."""
    chain, source = [node.name()], node
    while len(chain) < 3 and source.next_functions and (source := source.next_functions[0][0]):
        if not re.fullmatch(RESHAPING, source.name()):
            chain.append(source.name())
    target, reduction = node._saved_target, node._saved_reduction
    ignored = int((target == node._saved_ignore_index).sum()) if "Nll" in node.name() else 0
    term = Term([re.sub(r"(2D)?Backward\d", "", name) for name in chain], target.numel() - ignored, ignored)

    def note(gradients: Any) -> None:
        weights = gradients[0].float()
        if reduction == 0:  # one loss for each item, which the caller weighs
            weights = weights[target != node._saved_ignore_index] if ignored else weights
            term.items = int(weights.count_nonzero())
            term.ignored = target.numel() - term.items
        term.share = float(weights.sum()) * (term.items if reduction == 2 else 1)

    node.register_prehook(note)
    return term


def terms_of(node: Any, depth: int = 0) -> Iterator[Term]:
    """The loss functions of which a node is a weighted sum."""
    if node is not None and re.fullmatch(LOSS_NODES, node.name()):
        with contextlib.suppress(RuntimeError):  # it was not kept, or has been freed
            yield term_of(node)
    elif node is not None and depth < 10 and re.fullmatch(f"{ARITHMETIC}|{RESHAPING}", node.name()):
        for source, _ in node.next_functions:
            yield from terms_of(source, depth + 1)


@dataclass
class Targets:
    """The tokens of a batch as `[B, T]`, and the class that each position is trained to give, or -100."""

    ids: Tensor
    classes: Tensor
    shift: int | None = None  # how far ahead the targets stand among the ids, if they are those
    turned: bool = False  # the model takes `[T, B]`
    also_shifted: bool = False  # an earlier input holds them rightly shifted
    leaks: bool | None = None  # whether a position's logits depend on the token that is its target
    is_first: bool = True  # no other ids were looked up before these, as an encoder's would be
    mask: Tensor | None = None


def asked_for(gradient: Tensor | None) -> Tensor | None:
    """The targets that the gradient of some scores shows: a cross-entropy's is largest at the target."""
    if gradient is None or gradient.shape[-1] < 2 or not gradient.isfinite().all():
        return None
    sizes = gradient.float().abs()
    of_logits = gradient.float().sum(-1).abs() <= 0.02 * sizes.sum(-1)
    if not gradient.any() or not (of_logits | (gradient.count_nonzero(-1) == 1)).all():
        return None
    classes = gradient.argmin(-1) if gradient.shape[-1] == 2 else sizes.argmax(-1)
    return classes.masked_fill(~gradient.any(-1), -100)


def pairs_at(ids: Tensor, classes: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """Which positions have a target and a token that far ahead, and at which of them the two are one."""
    places = torch.arange(ids.shape[1], device=ids.device) + shift
    scored = (classes != -100) & (places >= 0) & (places < ids.shape[1])
    return scored, scored & (classes == ids.roll(-shift, 1))


def aligned(ids: Tensor, classes: Tensor) -> Targets:
    """The targets, with the shift and the axis by which nine in ten of them are the ids."""
    best, found = 0.9, Targets(ids, classes)
    for turned in (False, True):
        tokens, asked = (ids.T, classes.T) if turned else (ids, classes)
        for shift in SHIFTS[:1] if turned else SHIFTS:
            scored, same = pairs_at(tokens, asked, shift)
            telling = same.sum() >= 4 and len(set(asked[same].tolist())) > 2
            if telling and (share := float(same.sum() / scored.sum())) > best:
                best, found = share + 0.05, Targets(tokens, asked, shift, turned)
    return found


def sees_target(found: Targets, logits: Tensor, embedded: Tensor) -> bool:
    """Whether the logits of a position have a gradient in the embedding of its target."""
    assert found.shift is not None
    places = pairs_at(found.ids, found.classes, found.shift)[1].nonzero()
    row, place = places[len(places) // 2].tolist()
    scores = logits.reshape(*embedded.shape[:2], -1)[(place, row) if found.turned else (row, place)]
    [gradient] = torch.autograd.grad(scores[found.classes[row, place]], embedded, retain_graph=True)
    sizes = (gradient.transpose(0, 1) if found.turned else gradient).float().norm(dim=-1)[row]
    return bool(sizes[place + found.shift] > 1e-4 * sizes.max())


def targets_of(loss: Tensor, scores: list[Tensor], embedded: list[tuple[Tensor, Tensor]]) -> Targets | None:
    """What a loss asks of each position, given what may be the logits, and each lookup's ids and result."""
    lookups = [(ids, out) for ids, out in embedded if ids.ndim == 2 and ids.numel() > 1 and ids.max() > 1]
    lookups = [(ids, out) for ids, out in lookups if not (ids == torch.arange(ids.shape[1]).to(ids)).all()]
    for logits in scores:
        fitting = [pair for pair in lookups if logits.shape[:-1] in (pair[0].shape, (pair[0].numel(),))]
        if not fitting:
            continue
        [gradient] = torch.autograd.grad(loss, logits, retain_graph=True, allow_unused=True)
        if (classes := asked_for(gradient)) is None:
            continue
        tried = [(aligned(ids.clone(), classes.view(ids.shape)), out) for ids, out in fitting]
        if not (matches := [pair for pair in tried if pair[0].shift is not None]):
            return tried[0][0]
        found, out = matches[-1]  # a decoder's input comes after its encoder's
        found.is_first = out is lookups[0][1]
        found.also_shifted = any(other.shift == 1 for other, _ in matches[:-1])
        with contextlib.suppress(RuntimeError):  # frozen embeddings, or reentrant checkpointing
            same = [out for other, out in matches if torch.equal(other.ids, found.ids)]
            found.leaks = any(sees_target(found, logits, out) for out in same)
        return found
    return None
