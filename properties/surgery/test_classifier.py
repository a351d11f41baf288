"""`new_head`, `last_token`, `GPTClassifier` and `receptive_field`."""

import itertools
import math

import numpy as np
import torch
from hypothesis import strategies as st

import surgery
from headcheck.oracles import pooling
from headcheck.oracles import surgery as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.heads.inputs import EVERY_ROW, MIXED, RIGHT, TOKENS
from headcheck.properties.strategies import (
    DTYPES,
    HiddenBatch,
    TokenBatch,
    forms,
    hidden_batch,
    hidden_batches,
    mask_forms,
    normal,
    token_batches,
)
from headcheck.properties.surgery.inputs import (
    D_MODEL,
    MISSHAPEN_MASKS,
    N_HEADS,
    NOT_RIGHT_PADDED,
    VOCAB,
    gpt,
)
from headcheck.properties.tolerances import Tolerance, through_layers

STATES = [
    hidden_batch([[1]]),
    hidden_batch([[1, 0]]),
    hidden_batch(RIGHT, d_model=1),
    hidden_batch(EVERY_ROW, torch.float64, math.nan, d_model=3),
    *(hidden_batch(MIXED, dtype, math.inf) for dtype in DTYPES),
]
ONE_TOKEN = TokenBatch(np.array([[4]]), np.array([[0]]), np.array([[True]]))


def test_new_head_is_a_trainable_Linear() -> None:
    """`new_head` gives a trainable float32 `Linear(d_model, n_classes)` with a zero bias."""
    for d_model, n_classes in [(1, 2), (5, 3)]:
        with Case(surgery, d_model=d_model, n_classes=n_classes) as case:
            case.run("head = surgery.new_head(d_model, n_classes)")
            case.holds("isinstance(head, torch.nn.Linear)", "the head is a torch.nn.Linear")
            case.equal("(head.in_features, head.out_features)", (d_model, n_classes))
            case.equal("list(head.weight.shape)", [n_classes, d_model])
            case.close("head.bias", [0] * n_classes)
            case.equal(
                "[(p.requires_grad, str(p.dtype)) for p in head.parameters()]", [(True, "torch.float32")] * 2
            )


@for_all(st.integers(0, 2**32), 0, share=0.1)
def test_new_head_starts_small(seed: int) -> None:
    """The weights have mean 0 and standard deviation `0.02 / sqrt(d_model)`, to within 15% of the latter."""
    for d_model, n_classes in [(4, 2500), (2000, 5)]:
        with Case(surgery, d_model=d_model, n_classes=n_classes, seed=seed) as case:
            case.run("w = surgery.new_head(d_model, n_classes, seed).weight / (0.02 / d_model**0.5)")
            case.close("[w.mean().item(), w.std().item()]", [0, 1], Tolerance(atol=0.15))


def test_new_head_depends_on_rng_alone() -> None:
    """Equal seeds give equal weights, and different seeds different ones; `None` is a fixed default."""
    for head in ("surgery.new_head(4, 3, rng)", "surgery.GPTClassifier(backbone, 3, rng).classifier"):
        with Case(surgery, seeds=[0, 1, 2, 42, 2**32 + 1]) as case:
            case.run(f"backbone = {gpt(0)}", f"def weights(rng):\n    return str({head}.weight.tolist())")
            case.run("first = [weights(rng) for rng in [*seeds, None]]", "torch.rand(3)")
            case.equal("len(set(first[:-1]))", 5)
            case.holds("[weights(rng) for rng in [*seeds, None]] == first", "the same weights each time")
            case.holds(
                "[weights(surgery.PCG32(seed)) for seed in seeds] == first[:-1]",
                "an int is a seed for a PCG32",
            )


def test_new_head_refusals() -> None:
    """`new_head` refuses `d_model < 1` and `n_classes < 2`."""
    with Case(surgery) as case:
        for sizes in ("0, 2", "-1, 2", "4, 1", "4, 0", "4, -1"):
            case.refuses(f"surgery.new_head({sizes})")


@for_all(hidden_batches(tensors=False), *STATES)
def test_last_token_reads_the_last_real_position(batch: HiddenBatch) -> None:
    """`last_token` is the state at each row's last real position, in `h`'s dtype, whatever the padding."""
    with Case(surgery, **batch._asdict()) as case:
        case.run("last = surgery.last_token(h, mask)")
        case.close("last", pooling.pool(batch.h.double(), batch.mask, "last"))
        case.equal("str(last.dtype)", str(batch.h.dtype))
        case.unchanged("h", "mask")


def test_last_token_keeps_what_it_reads() -> None:
    """The state at the last real position comes back as it is, even if it is NaN or infinite."""
    with Case(surgery, mask=[[1, 1, 0]]) as case:
        case.run("h = torch.ones(1, 3, 2)", "h[0, 1] = torch.tensor([torch.nan, torch.inf])")
        case.equal("str(surgery.last_token(h, mask).tolist())", "[[nan, inf]]")


def test_last_token_mask_forms() -> None:
    """A mask is bool or 0/1, as a tensor, an array or a list, and `None` means all real."""
    h = hidden_batch(MIXED).h
    for mask in [*mask_forms(MIXED), None]:
        with Case(surgery, h=h, mask=mask) as case:
            call = "surgery.last_token(h)" if mask is None else "surgery.last_token(h, mask)"
            case.close(call, pooling.pool(h, mask, "last"))
            case.unchanged("mask")


def test_last_token_of_a_long_row() -> None:
    """The position is exact in a long row, whatever the dtypes of `h` and the mask."""
    for dtype in ("bool", "uint8"):
        with Case(surgery) as case:
            case.run(
                "h = (torch.arange(2100) % 7).reshape(1, -1, 1).bfloat16()",
                f"mask = (torch.arange(2100) < 2052)[None].to(torch.{dtype})",
            )
            case.close("surgery.last_token(h, mask)", [[2051 % 7]])


@for_all(hidden_batches(dtypes=[torch.float64], tensors=False), STATES[3], share=0.3)
def test_last_token_gradient(batch: HiddenBatch) -> None:
    """The gradient flows to the position that was read, and is zero elsewhere."""
    upstream = normal(1, len(batch.h), batch.h.shape[2])
    with Case(surgery, **batch._asdict(), upstream=torch.tensor(upstream)) as case:
        case.run("surgery.last_token(h.requires_grad_(), mask).backward(upstream)")
        case.close("h.grad", pooling.pool_grad(batch.h, batch.mask, "last", upstream))


def test_last_token_refusals() -> None:
    """`last_token` refuses a mask of another shape, and a batch in which any row has no real token."""
    for mask in [*MISSHAPEN_MASKS, [[1] * 4, [0] * 4], [[0] * 4, [1] * 4], [[0] * 4] * 2]:
        with Case(surgery, h=torch.ones(2, 4, 3), mask=mask) as case:
            case.refuses("surgery.last_token(h, mask)")


def test_GPTClassifier_leaves_the_backbone_whole() -> None:
    """`backbone` is the very model given, with its weights and flags, and still predicts tokens."""
    with Case(surgery) as case:
        case.run(
            f"backbone = widen({gpt(1)})",
            "backbone.pos_emb.requires_grad_(False)",
            "def state():\n    return [(p.tolist(), p.requires_grad) for p in backbone.parameters()]",
            "before, logits = state(), backbone([[3, 1]])",
            "clf = surgery.GPTClassifier(backbone, 3)",
        )
        case.holds(
            "dict(clf.named_children()).get('backbone') is backbone", "the very backbone, as a submodule"
        )
        case.holds("state() == before", "the backbone's parameters are as they were")
        case.agree("backbone([[3, 1]])", "logits")
        case.equal(
            "sorted((n, p.requires_grad) for n, p in clf.named_parameters() if n[:9] != 'backbone.')",
            [("classifier.bias", True), ("classifier.weight", True)],
        )


def test_GPTClassifier_has_a_new_head() -> None:
    """`classifier` is `new_head(d_model, n_classes, rng)`, in the backbone's dtype and on its device."""
    with Case(surgery) as case:
        case.run(f"backbone = {gpt(0)}", "head = surgery.GPTClassifier(backbone, 3, 5).classifier")
        case.holds("isinstance(head, torch.nn.Linear)", "the head is a torch.nn.Linear")
        case.agree("head.weight", f"surgery.new_head({D_MODEL}, 3, 5).weight")
        case.close("head.bias", [0, 0, 0])
        case.refuses("surgery.GPTClassifier(backbone, 1)")
        for dtype, device in [("bfloat16", "cpu"), ("float64", "cpu"), ("float32", "meta")]:
            case.run(f"head = surgery.GPTClassifier(backbone.to({device!r}, torch.{dtype}), 2).classifier")
            case.equal(
                "[(str(p.dtype), p.device.type) for p in head.parameters()]", [(f"torch.{dtype}", device)] * 2
            )


@for_all(token_batches(VOCAB), ONE_TOKEN, TOKENS, share=0.4)
def test_GPTClassifier_logits(batch: TokenBatch) -> None:
    """The logits are `classifier(last_token(backbone.hidden(ids)))`: what each row gets alone, unpadded."""
    with Case(surgery, ids=batch.ids, mask=batch.mask) as case:
        case.run(f"clf = widen(surgery.GPTClassifier({gpt()}, 3).double())")
        weights, tolerance = case.value("clf.state_dict()"), through_layers(torch.float64)
        case.close(
            "clf(ids, mask)", oracle.class_logits(weights, batch.ids, batch.mask, n_heads=N_HEADS), tolerance
        )
        case.close(
            "clf.eval()(ids)", oracle.class_logits(weights, batch.ids, None, n_heads=N_HEADS), tolerance
        )


def test_GPTClassifier_input_forms() -> None:
    """Ids and masks may be tensors, arrays or lists, and are not changed."""
    for ids, mask in zip(itertools.cycle(forms(TOKENS.ids)), mask_forms(TOKENS.mask)):
        with Case(surgery, ids=ids, mask=mask) as case:
            case.run(f"clf = widen(surgery.GPTClassifier({gpt(0)}, 3))")
            expected = oracle.class_logits(
                case.value("clf.state_dict()"), TOKENS.ids, TOKENS.mask, n_heads=N_HEADS
            )
            case.close("clf(ids, attn_mask=mask)", expected, through_layers(torch.float32))
            case.unchanged("ids", "mask")


def test_GPTClassifier_gradients() -> None:
    """Gradients flow to the head, and through it to the backbone."""
    with Case(surgery, ids=TOKENS.ids, mask=TOKENS.mask) as case:
        case.run(
            f"clf = widen(surgery.GPTClassifier({gpt(1)}, 3).double())",
            "def gradient(logits):\n"
            "    grads = torch.autograd.grad(logits.square().sum(), list(clf.parameters()))\n"
            "    return torch.cat([grad.flatten() for grad in grads])",
        )
        by_hand = "clf.classifier(clf.backbone.hidden(ids)[[0, 1, 2], [3, 1, 0]])"
        case.agree("gradient(clf(ids, mask))", f"gradient({by_hand})", Tolerance(1e-9, 1e-9))


def test_GPTClassifier_refusals() -> None:
    """`forward` refuses what `last_token` does, and anything but right padding."""
    for mask in [*NOT_RIGHT_PADDED, *MISSHAPEN_MASKS, [[1] * 4, [0] * 4]]:
        with Case(surgery, ids=TOKENS.ids[:2], mask=mask) as case:
            case.run(f"clf = surgery.GPTClassifier({gpt(0)}, 2)")
            case.refuses("clf(ids, mask)")


def test_receptive_field_of_a_GPT() -> None:
    """State `t` of a `GPT` depends on tokens 0 to `t`, so only the last sees the whole row."""
    for ids in [[4], *forms([3, VOCAB - 1, 0, 3])]:
        with Case(surgery, ids=ids) as case:
            case.run(f"field = surgery.receptive_field(widen({gpt(1)}.double()), ids)")
            case.close("field", np.tri(len(ids)))
            case.equal("str(field.dtype)", "torch.bool")
            case.unchanged("ids")


def test_receptive_field_is_measured() -> None:
    """`[t, s]` is true when `(ids[s] + 1) % V` for `ids[s]` moves a unit of state `t` by over 1e-6."""
    # State t reads token s with this weight. 2 ** -19 is just over the bound, and 2 ** -20 just under it.
    reads = np.array([[0, 1, 0, -1], [2**-19, 0, 2**-20, 0], [-(2**-19), 1, 1, 2**-20], [0, 0, 0, 1]])
    # Each id's vector. A step up from an even id moves two units by 1, and from an odd id none.
    meaning = [[x, x, 5, 5, 5] for x in (1, 2, 2, 1, 1, 2, 2)]
    for ids, moved in [([0, 2, 4, 6], [1, 1, 1, 1]), ([0, 1, 6, 3], [1, 0, 1, 0])]:
        with Case(surgery, ids=ids, reads=reads, meaning=np.array(meaning, dtype=float)) as case:
            case.run(
                "backbone = torch.nn.Module()",
                "backbone.config = type('Config', (), {'vocab': 7})",
                "backbone.hidden = lambda ids: torch.tensor(reads @ meaning[np.asarray(ids)])",
            )
            case.close("surgery.receptive_field(backbone, ids)", np.abs(reads) * moved > 1e-6)
