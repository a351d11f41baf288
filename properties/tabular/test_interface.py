"""What the module exports, and what all the heads have in common."""

import tabular
from headcheck.properties.case import Case
from headcheck.properties.signatures import check_signatures
from headcheck.properties.tabular.inputs import F32, Rows, build
from headcheck.properties.tolerances import through_layers

SIGNATURES = {
    "RetrievalClassificationHead": "d_model, n_heads=6, head_dim=64, rng=None",
    "RetrievalClassificationHead.forward": (
        "self, query_hidden, context_hidden, context_labels, n_classes, context_mask=None"
    ),
    "LinearClassificationHead": "d_model, rng=None",
    "LinearClassificationHead.forward": "self, query_hidden, n_classes",
    "class_nll": "logits, labels",
    "fit_temperature": "held_out",
    "normalize_targets": "context_y, query_y, context_mask=None",
    "ScalarHead": "d_model, rng=None",
    "ScalarHead.forward": "self, query_hidden",
    "ScalarHead.loss": "self, predictions, y",
    "BarHead": "d_model, borders, rng=None",
    "BarHead.forward": "self, query_hidden",
    "BarHead.bucket": "self, y",
    "BarHead.loss": "self, logits, y",
    "BarHead.mean": "self, logits",
    "BarHead.quantiles": "self, logits, levels",
    "pinball_loss": "quantiles, y, levels",
    "QuantileHead": "d_model, levels=None, rng=None",  # its default is judged by what it does
    "QuantileHead.forward": "self, query_hidden",
    "QuantileHead.loss": "self, quantiles, y",
    "crossing_rate": "quantiles",
    "coverage": "lower, upper, y",
    "interval_width": "lower, upper",
}
BLOCKS = "PCG32 ece Tasks sample_classification sample_regression InContextConfig InContextEncoder"


def mlp(outputs: int) -> dict[str, list[int]]:
    return {"mlp.0.weight": [6, 3], "mlp.0.bias": [6], "mlp.2.weight": [outputs, 6], "mlp.2.bias": [outputs]}


# Each head, with `{}` for `d_model` and its keywords, and its parameters when `d_model` is 3.
HEADS = {
    "RetrievalClassificationHead({})": {"q_proj.weight": [384, 3], "k_proj.weight": [384, 3]},
    "LinearClassificationHead({})": {"classifier.weight": [160, 3], "classifier.bias": [160]},
    "ScalarHead({})": mlp(1),
    "BarHead({}, borders=[0.0, 1.0, 3.0])": mlp(2),
    "QuantileHead({})": mlp(3),
}
WEIGHTS = (
    "def weights(rng):\n    head = tabular.{}\n"
    "    return tuple(p.detach().numpy().tobytes() for _, p in sorted(head.named_parameters()))"
)


def test_tabular_exports_its_constants_and_blocks() -> None:
    """The module exports `MAX_CLASSES`, `MAX_BUCKETS`, `MIN_PROB`, `TEMPERATURES` and the provided blocks."""
    with Case(tabular) as case:
        case.equal("tabular.MAX_CLASSES", 160)
        case.equal("tabular.MAX_BUCKETS", 5000)
        case.equal("tabular.MIN_PROB", 1e-6)
        case.equal("tabular.TEMPERATURES", (0.05, 20.0))
        for name in BLOCKS.split():
            case.holds(f"callable(tabular.{name})", f"{name} is exported")


def test_tabular_functions_have_the_contract_signatures() -> None:
    """The module exports the contract's names, with its parameters in its order and its defaults."""
    check_signatures(tabular, SIGNATURES)


def test_heads_have_exactly_the_named_parameters() -> None:
    """Heads are modules with exactly the parameters of the layers that the contract names, all trainable."""
    for head, shapes in HEADS.items():
        with Case(tabular) as case:
            case.run(f"head = tabular.{head.format(3)}")
            case.holds("isinstance(head, torch.nn.Module)", "the head is a torch.nn.Module")
            case.equal("{name: list(p.shape) for name, p in head.named_parameters()}", shapes)
            case.holds("all(p.requires_grad for p in head.parameters())", "every parameter is trainable")
            case.holds("all(p.isfinite().all() for p in head.parameters())", "the weights are numbers")
            for layer in sorted({name.rpartition(".")[0] for name in shapes}):
                case.holds(f"isinstance(head.get_submodule({layer!r}), torch.nn.Linear)", "it is a Linear")
            if "mlp.0.bias" in shapes:
                case.holds("isinstance(head.mlp, torch.nn.Sequential)", "mlp is a Sequential")
                case.holds("isinstance(head.mlp[1], torch.nn.GELU)", "its second layer is a GELU")


def test_heads_refuse_d_model_below_one() -> None:
    """Each head refuses `d_model < 1`."""
    for head in HEADS:
        with Case(tabular) as case:
            case.run(f"tabular.{head.format(1)}")
            case.refuses(f"tabular.{head.format(0)}")
            case.refuses(f"tabular.{head.format(-1)}")


def test_heads_give_the_same_results_in_train_and_eval_mode() -> None:
    """Each head gives the same results in train and eval mode, and does not change the states it is given."""
    calls = ["head(h, h, labels, 3).logits", "head(h, 3)", "head(h)", "head(h)", "head(h)"]
    batch = Rows((2, 6), 3)
    for head, call in zip(HEADS, calls, strict=True):
        with Case(tabular, h=batch.values(0, 3), labels=batch.labels()) as case:
            build(case, head.format(3), F32)
            case.run("head.train()", f"trained = {call}", "head.eval()")
            case.agree(call, "trained", through_layers(F32))
            case.unchanged("h", "labels")


def test_heads_equal_seeds_give_equal_weights() -> None:
    """`rng` is a `PCG32`, an int seed for one, or `None` for a fixed default; equal seeds, equal weights."""
    for head in HEADS:
        with Case(tabular) as case:
            case.run(WEIGHTS.format(head.format("3, rng=rng")))
            for first, second in [(None, None), (0, 0), (7, "tabular.PCG32(7)"), (0, "tabular.PCG32(0)")]:
                case.run(f"first = weights({first})", "torch.rand(3)")
                case.holds(f"weights({second}) == first", "the same seed gives the same weights")


def test_heads_different_seeds_give_different_weights() -> None:
    """Different seeds give different initial weights."""
    for head in HEADS:
        with Case(tabular, seeds=[0, 1, 2, 42, 257, 2**32 + 1]) as case:
            case.run(WEIGHTS.format(head.format("3, rng=rng")))
            case.equal("len({weights(seed) for seed in seeds})", 6)
