"""`freeze`, `audit` and `moment_bytes`."""

import torch
from hypothesis import strategies as st

import surgery
from headcheck.oracles import surgery as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.surgery.inputs import D_FF, D_MODEL, N_CTX, VOCAB, assembled, gpt

TRAINABLE = "sorted(name for name, p in model.named_parameters() if p.requires_grad)"
AUDIT = "dict(surgery.audit(model))"
STEP = "def step():\n    sum(p.sum() for p in model.parameters()).backward()\n    optimizer.step()"
# No final norm, and a part that stands after the blocks.
ENCODER = (
    "torch.nn.ModuleDict({'layers': torch.nn.ModuleList(torch.nn.LayerNorm(2) for _ in range(2)), "
    "'pooler': torch.nn.Linear(2, 2)})"
)


def check_regimes(backbone: str, n_layers: int, calls: list[tuple[str, int, int]]) -> None:
    """Each call on a model that is all trainable, on one that is all frozen, and after the call before it."""
    with Case(surgery) as case:
        case.run(f"model = {assembled(backbone)}", "model['gate'] = torch.nn.Linear(1, 1)")
        names = case.value("list(dict(model.named_parameters()))")
        for regime, n_blocks, stage in calls:
            for start in ("pass", "model.requires_grad_(True)", "model.requires_grad_(False)"):
                case.run(start, f"surgery.freeze(model, {regime!r}, {n_blocks}, {stage})")
                case.equal(TRAINABLE, oracle.trainable_names(names, n_layers, regime, n_blocks, stage))


def test_freeze_head() -> None:
    """The regime "head" trains exactly the classifier, whatever trained before."""
    check_regimes(gpt(), 2, [("head", 1, 0), ("head", 2, 1), ("head", 0, -1)])
    check_regimes(gpt(0), 0, [("head", 1, 0)])


@for_all(st.integers(1, 4), 1, 3, share=0.1)
def test_freeze_tail(n_layers: int) -> None:
    """The regime "tail" trains exactly the classifier, the final norm and the last `n_blocks` blocks."""
    check_regimes(
        gpt(n_layers),
        n_layers,
        [("tail", k, 0) for k in range(n_layers, 0, -1)] + [("tail", 1, -1), ("tail", 1, 9)],
    )


def test_freeze_full() -> None:
    """The regime "full" trains every parameter."""
    check_regimes(gpt(), 2, [("full", 1, 0), ("full", 9, 1), ("full", 0, -1)])


@for_all(st.integers(0, 4), 0, 3, share=0.1)
def test_freeze_gradual(n_layers: int) -> None:
    """The regime "gradual" is "head" at stage 0, a tail of `stage` blocks up to L, and "full" after that."""
    stages = [*range(n_layers + 3), 50, 0]
    check_regimes(gpt(n_layers), n_layers, [("gradual", 1, stage) for stage in stages] + [("gradual", 9, 1)])


def test_freeze_other_backbones() -> None:
    """A backbone has any number of blocks in `layers`, and perhaps a `final_norm`."""
    check_regimes(
        ENCODER, 2, [("head", 1, 0), ("tail", 1, 0), ("tail", 2, 0), ("gradual", 1, 2), ("gradual", 1, 3)]
    )
    deep = ENCODER.replace("range(2)", "range(12)")  # block 1 is not block 10 or 11
    check_regimes(deep, 12, [("tail", 1, 0), ("tail", 11, 0), ("gradual", 1, 3)])


def test_freeze_defaults() -> None:
    """The regimes are `("head", "tail", "full", "gradual")`; `n_blocks` is 1 and `stage` 0 by default."""
    with Case(surgery) as case:
        case.equal("surgery.REGIMES", ("head", "tail", "full", "gradual"))
        case.run(f"model = {assembled(gpt())}")
        names = case.value(TRAINABLE)
        for regime in ("tail", "gradual"):
            case.run(f"surgery.freeze(model, {regime!r})")
            case.equal(TRAINABLE, oracle.trainable_names(names, 2, regime, 1, 0))


def test_freeze_drops_stale_gradients() -> None:
    """A frozen parameter is left with no `.grad`; the others keep theirs, and no value changes."""
    for regime in ("'head'", "'tail'", "'full'", "'gradual', stage=2"):
        with Case(surgery) as case:
            case.run(
                f"model = {assembled(gpt())}",
                "sum(p.sum() for p in model.parameters()).backward()",
                "model.backbone.pos_emb.requires_grad_(False)",
                "before = [(p, p.tolist()) for p in model.parameters()]",
                f"surgery.freeze(model, {regime})",
                "trainable = [p for p in model.parameters() if p.requires_grad]",
            )
            case.equal(
                "[n for n, p in model.named_parameters() if not p.requires_grad and p.grad is not None]", []
            )
            case.holds(
                "all(p.grad is not None and p.grad.eq(1).all() for p in trainable)",
                "a trainable parameter keeps its gradient",
            )
            case.holds(
                "all(p is old and p.tolist() == was for p, (old, was) in zip(model.parameters(), before))",
                "the parameters are the same objects, with the same values",
            )


def test_freeze_refusals() -> None:
    """`freeze` refuses, changing nothing, an unknown regime, a tail outside 1 to L and a negative stage."""
    with Case(surgery) as case:
        case.run(
            f"model = {assembled(gpt())}",
            "sum(p.sum() for p in model.parameters()).backward()",
            "model.backbone.final_norm.requires_grad_(False)",
            "def state():\n    return [(p.requires_grad, p.grad is None) for p in model.parameters()]",
            "before = state()",
        )
        for bad in ("'lora'", "'Head'", "''", "'tail', 0", "'tail', -1", "'tail', 3", "'gradual', stage=-1"):
            case.refuses(f"surgery.freeze(model, {bad})")
            case.holds("state() == before", "a refused call changes nothing")


def test_audit_gpt2_small() -> None:
    """GPT-2 small with two classes, on the meta device, trains 1,538, 7,090,946 or 124,441,346 numbers."""
    with Case(surgery) as case:
        case.run(
            "config = surgery.GPTConfig(50257, 1024, 768, 12, 12, 3072)",
            "with torch.device('meta'):\n    gpt = surgery.GPT(config)",
            "model = surgery.GPTClassifier(gpt, 2)",
        )
        for regime, trainable in [("head", 1_538), ("tail", 7_090_946), ("full", 124_441_346)]:
            case.run(f"surgery.freeze(model, {regime!r})")
            case.equal(AUDIT, oracle.audit(124_441_346, trainable, 4))


@for_all(
    st.tuples(st.integers(1, 3), st.sampled_from([torch.float32, torch.float64])),
    (2, torch.bfloat16),
    share=0.2,
)
def test_audit_counts(drawn: tuple[int, torch.dtype]) -> None:
    """`audit` counts the numbers, and the bytes of a gradient and two moments for each trainable one."""
    n_layers, dtype = drawn
    counts = oracle.gpt_counts(VOCAB, N_CTX, D_MODEL, n_layers, D_FF, 3)
    with Case(surgery) as case:
        case.run(f"model = {assembled(gpt(n_layers))}.to({dtype})")
        for line, trainable in [
            ("pass", counts["full"]),
            ("model.requires_grad_(False)", 0),
            ("model.classifier.requires_grad_(True)", counts["head"]),
        ]:
            case.run(line)
            case.equal(AUDIT, oracle.audit(counts["full"], trainable, dtype.itemsize))
        case.equal(f"{{type(count).__name__ for count in {AUDIT}.values()}}", {"int"})


def test_audit_of_any_module() -> None:
    """A shared parameter counts once, a buffer not at all, and each one's bytes are in its own dtype."""
    with Case(surgery) as case:
        case.run(
            "model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))",
            "model[1].weight = model[0].weight",
            "model[1].bias.requires_grad_(False)",
            "model.append(torch.nn.BatchNorm1d(2).double())",
        )
        expected = {"total": 24, "trainable": 19, "frozen": 5, "gradient_bytes": 92, "optimizer_bytes": 184}
        case.equal(AUDIT, expected)
        case.run("model[0].requires_grad_(False)")
        case.equal(AUDIT, oracle.audit(24, 4, 8))
        case.equal("dict(surgery.audit(torch.nn.ReLU()))", oracle.audit(0, 0, 4))


def test_moment_bytes_is_what_AdamW_holds() -> None:
    """`moment_bytes` is the state that an AdamW holds right now, without its step counters."""
    for options, moments in [("", 2), (", amsgrad=True", 3)]:
        with Case(surgery) as case:
            case.run(
                "model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(1, 1).double())",
                "model[0].weight.requires_grad_(False)",
                "groups = [{'params': layer.parameters()} for layer in model]",
                f"optimizer = torch.optim.AdamW(groups{options})",
                STEP,
            )
            for line, held in [
                ("pass", 0),
                ("step()", 3 * 4 + 2 * 8),
                ("model.requires_grad_(True)", 3 * 4 + 2 * 8),
                ("step()", 15 * 4 + 2 * 8),
                ("model.requires_grad_(False).zero_grad()", 15 * 4 + 2 * 8),
            ]:
                case.run(line)
                case.equal("surgery.moment_bytes(optimizer)", moments * held)
