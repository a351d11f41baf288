"""`RetrievalClassificationHead`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

import tabular
from headcheck.oracles import tabular as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.strategies import mask_forms, masks, seeds
from headcheck.properties.tabular.inputs import (
    BAD_MASKS,
    DTYPES,
    F32,
    F64,
    Rows,
    build,
    check_gradients,
    check_tensor,
    misshapen,
)
from headcheck.properties.tolerances import Tolerance, rounding, through_layers

CALL = "head(query, context, labels, n_classes, mask)"
FIELDS = ("logits", "probs", "read_weights")
# Scores are then the products of the queries' and the context's single units.
UNIT_HEAD = (
    "head = tabular.RetrievalClassificationHead(1, 1, 1).to(query.dtype)",
    "for p in head.parameters():\n    torch.nn.init.ones_(p)",
)


class Episode(NamedTuple):
    mask: Any
    n_query: int = 2
    n_classes: int = 3
    n_heads: int = 2
    head_dim: int = 3
    dtype: torch.dtype = F32
    seed: int = 0

    def inputs(self) -> dict[str, Any]:
        mask = torch.tensor(self.mask, dtype=torch.bool)
        context = Rows(tuple(mask.shape), self.n_classes, self.dtype, self.seed)
        query = context._replace(shape=(len(mask), self.n_query))
        states = {"query": query.values(0, 4), "context": context.values(1, 4)}
        return states | {"labels": context.labels(), "n_classes": self.n_classes, "mask": mask}


def episodes() -> st.SearchStrategy[Episode]:
    size, classes = st.integers(1, 4), st.integers(2, 6)
    return st.builds(Episode, masks(), size, classes, size, size, st.sampled_from(DTYPES), seeds())


GAPS = [[1, 1, 0, 0, 0], [0, 1, 0, 1, 1], [0, 0, 0, 1, 0]]
CORNERS = [
    Episode([[1]], 1, 2, 1, 1),
    Episode([[1, 1, 1]]),
    Episode([[1, 0, 1]], dtype=F64),
    Episode([[1, 1, 0], [0, 1, 1], [1, 1, 1]], 3, 3, 3, 3),  # every axis could pass for every other
    Episode(GAPS, 4, 6, dtype=F64),
]


@contextmanager
def reading(episode: Episode, **changes: Any) -> Iterator[tuple[Case, dict[str, Any]]]:
    """A case with a `head`, and all the values that the oracle needs."""
    inputs = episode.inputs() | changes
    with Case(tabular, **inputs) as case:
        head = f"RetrievalClassificationHead(4, {episode.n_heads}, {episode.head_dim})"
        yield case, inputs | build(case, head, episode.dtype, episode.seed) | {"n_heads": episode.n_heads}


def expected(given: dict[str, Any]) -> dict[str, Any]:
    names = ("n_heads", "query", "context", "labels", "n_classes", "mask")
    return dict(zip(FIELDS, oracle.retrieval(given, *(given[name] for name in names)), strict=True))


def check(episode: Episode, *fields: str, **changes: Any) -> None:
    with reading(episode, **changes) as (case, given):
        case.run(f"out = {CALL}")
        wanted = expected(given)
        for field in fields or FIELDS:
            check_tensor(case, f"out.{field}", wanted[field], episode.dtype, through_layers(episode.dtype))
        case.unchanged("query", "context", "labels", "mask")


def test_retrieval_worked_example() -> None:
    """Rows with equal states get equal weight, so a duplicated row counts twice."""
    for labels, probs in ([0, 0, 0, 2], [0.75, 0, 0.25]), ([0, 0, 0, 2, 2], [0.6, 0, 0.4]):
        with Case(tabular, context=torch.ones(1, len(labels), 2), labels=torch.tensor([labels])) as case:
            case.run("out = tabular.RetrievalClassificationHead(2)(context[:, :1], context, labels, 3)")
            case.close("out.probs", [[probs]], through_layers(F32))


def test_retrieval_keeps_its_sizes() -> None:
    """`n_heads` and `head_dim` are attributes, 6 and 64 by default, and each is refused below 1."""
    with Case(tabular) as case:
        for given, sizes in ("5", (6, 64)), ("5, 1, 3", (1, 3)), ("5, 3, 1", (3, 1)):
            case.run(f"head = tabular.RetrievalClassificationHead({given})")
            case.equal("head.n_heads, head.head_dim", sizes)
        for given in ("0, 1", "1, 0", "-1, -1"):
            case.refuses(f"tabular.RetrievalClassificationHead(5, {given})")


def test_retrieval_returns_a_Readout() -> None:
    """`forward` returns the named tuple `Readout(logits, probs, read_weights)`."""
    with reading(CORNERS[1]) as (case, _):
        case.run(f"out = {CALL}")
        case.holds(
            "isinstance(out, tabular.Readout) and isinstance(out, tuple)", "a Readout, which is a tuple"
        )
        case.equal("out._fields", FIELDS)


@for_all(episodes(), *CORNERS)
def test_retrieval_read_weights_are_the_mean_attention(episode: Episode) -> None:
    """`read_weights` is the mean over heads of the softmax, over real rows, of `q · k / √head_dim`."""
    check(episode, "read_weights")


@for_all(episodes(), *CORNERS)
def test_retrieval_probs_are_the_weight_on_each_class(episode: Episode) -> None:
    """`probs` sums the read weights of each class's real rows, and `logits` is its clipped log."""
    check(episode, "probs", "logits")


def test_retrieval_at_its_default_and_largest_sizes() -> None:
    """The head reads every row of a long context, for up to `MAX_CLASSES` classes, whatever its own sizes."""
    labels = torch.arange(300)[None] % 160
    check(Episode([[1] * 300], 1, 160, 6, 64, F64), labels=labels)
    check(Episode([[1, 1]], 300, 2, 1, 2, F64))


@for_all(episodes(), *CORNERS, share=0.4)
def test_retrieval_has_two_sums_to_one(episode: Episode) -> None:
    """`read_weights` sums to one over context rows, and `probs` over classes."""
    with reading(episode) as (case, given):
        case.run(f"out = {CALL}")
        ones = np.ones(given["query"].shape[:2])
        tolerance = rounding(episode.dtype, given["mask"].shape[1] + episode.n_classes)
        case.close("out.read_weights.sum(2)", ones, tolerance)
        case.close("out.probs.sum(2)", ones, tolerance)


@for_all(episodes(), *CORNERS, share=0.4)
def test_retrieval_is_equivariant_to_renaming_classes(episode: Episode) -> None:
    """Renaming the classes permutes `probs` and `logits`, and leaves `read_weights` as it is."""
    order = np.random.default_rng(episode.seed).permutation(episode.n_classes)
    names = torch.tensor(np.roll(order, 1)[order.argsort()])  # one cycle, so that no class keeps its name
    with reading(episode, names=names) as (case, _):
        case.run(f"out = {CALL}", "renamed = head(query, context, names[labels], n_classes, mask)")
        for field, index in zip(FIELDS, ["[:, :, names]", "[:, :, names]", ""], strict=True):
            case.agree(f"renamed.{field}{index}", f"out.{field}", through_layers(episode.dtype))


def test_retrieval_gives_an_absent_class_nothing() -> None:
    """`C` is `n_classes`. A class with no real row has probability 0 and logit `log(MIN_PROB)`."""
    with reading(Episode([[1, 1, 0]], 1, 5), labels=torch.tensor([[1, 3, 2]])) as (case, _):
        case.run(f"out = {CALL}")
        case.equal("list(out.probs.shape)", [1, 1, 5])
        case.close("out.probs[0, 0, ::2]", [0, 0, 0])
        case.close("out.logits[0, 0, ::2]", [math.log(1e-6)] * 3, through_layers(F32))


def test_retrieval_logits_are_the_log_of_the_clipped_probs() -> None:
    """`logits` is `log(clip(probs, MIN_PROB, 1))`, and `probs` itself is not clipped."""
    probs = np.array([1 - 2.51e-6, 2e-6, 5e-7, 1e-8])
    context = torch.tensor(np.log(probs)).reshape(1, 4, 1)
    with Case(tabular, query=torch.ones(1, 1, 1, dtype=F64), context=context) as case:
        case.run(*UNIT_HEAD, "out = head(query, context, torch.arange(4)[None], 4)")
        case.close("out.probs", [[probs]], Tolerance(rtol=1e-12))
        case.close("out.logits", np.log([[[*probs[:2], 1e-6, 1e-6]]]), through_layers(F64))
    # Rounding takes some of these sums past 1.
    with reading(Episode([[1] * 7], 60), labels=torch.zeros(1, 7, dtype=torch.int64)) as (case, _):
        case.holds(f"({CALL}.logits <= 0).all()", "no logit is above log(1)")


def test_retrieval_takes_masks_as_bool_or_0_1_or_None() -> None:
    """`context_mask` is a bool or 0/1 tensor, and `None` means all real."""
    for mask in mask_forms(GAPS):
        if isinstance(mask, torch.Tensor):
            check(Episode(GAPS), "probs", mask=mask)
    check(Episode([[1, 1, 1]] * 2), mask=None)


def test_retrieval_gives_a_masked_row_no_weight() -> None:
    """A masked row has a read weight of exactly 0, however low the real rows score."""
    for dtype in DTYPES:
        query = torch.tensor([[[1e-3], [1e3], [1e15], [-1e15]]], dtype=dtype)
        with Case(tabular, query=query, context=torch.tensor([[[-1e8], [0], [-2e8]]], dtype=dtype)) as case:
            case.run(
                *UNIT_HEAD, "out = head(query, context, torch.arange(3)[None], 3, torch.tensor([[1, 0, 1]]))"
            )
            case.close("out.read_weights", [[[1, 0, 0]] * 3 + [[0, 0, 1]]], Tolerance(rtol=1e-6))


@for_all(episodes(), CORNERS[2], Episode(GAPS), share=0.2)
def test_retrieval_ignores_what_stands_in_masked_rows(episode: Episode) -> None:
    """NaN, infinity or any label in a masked row changes no result and no gradient; its own gradient is 0."""
    with reading(episode) as (case, _):
        case.run(
            "def results(context, labels):\n"
            "    leaves = [query.requires_grad_(), context.requires_grad_(), *head.parameters()]\n"
            f"    out = {CALL}\n"
            "    return [*out, *torch.autograd.grad(out.probs.square().sum(), leaves)]",
            "clean = results(context.clone(), labels)",
        )
        case.holds("not clean[4][~mask].any()", "a masked row's gradient is 0")
        for state, label in ("np.nan", -100), ("np.inf", episode.n_classes), ("-1e30", 2**40):
            spoilt = f"context.masked_fill(~mask[:, :, None], {state}), labels.masked_fill(~mask, {label})"
            case.run(f"dirty = results({spoilt})")
            for index in range(7):
                case.agree(f"dirty[{index}]", f"clean[{index}]", through_layers(episode.dtype))


def test_retrieval_carries_gradients() -> None:
    """Each result carries gradients back to the hidden states and the parameters."""
    for field in FIELDS:
        with reading(Episode(GAPS, dtype=F64)) as (case, given):
            leaves = {name: given[name] for name in ("query", "context", "q_proj.weight", "k_proj.weight")}

            def result(moved: dict[str, Any], given: dict[str, Any] = given, field: str = field) -> Any:
                return expected(given | moved)[field]

            check_gradients(case, f"{CALL}.{field}", leaves, result)


def test_retrieval_refuses_bad_classes_and_labels() -> None:
    """Refuses `n_classes` outside 2 to `MAX_CLASSES`, labels not `[B, Nc]`, and a real label of no class."""
    with reading(Episode([[1, 1, 1], [1, 0, 1]]), labels=torch.zeros(2, 3, dtype=torch.int64)) as (case, _):
        case.run(CALL)
        for n_classes in (1, 0, -1, 161):
            case.refuses(f"head(query, context, labels, {n_classes})")
        for labels in misshapen("labels"):
            case.refuses(f"head(query, context, {labels}, 3)")
        for label in (-1, -100, 3):
            for mask in ("None", "mask"):
                case.refuses(f"head(query, context, torch.tensor([[0, 0, 0], [0, 0, {label}]]), 3, {mask})")


def test_retrieval_refuses_bad_masks() -> None:
    """A mask of another shape is refused, and so is a batch in which any task has no real row."""
    with reading(Episode([[1, 1, 1]] * 2)) as (case, _):
        case.run(CALL)
        for mask in BAD_MASKS:
            case.refuses(f"head(query, context, labels, 3, {mask})")
