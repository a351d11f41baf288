"""The heads, fed by the provided sampler and encoder."""

import tabular
from headcheck.oracles import tabular as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.strategies import as_array, seeds
from headcheck.properties.tabular.inputs import F32, build
from headcheck.properties.tolerances import through_layers

ENCODER = "encoder = widen(tabular.InContextEncoder(tabular.InContextConfig(2, 8, 2, 1, 8, {})))"
ENCODE = "context, query = encoder(tasks.context_x, {}, tasks.query_x)"
TRAINS_THE_ENCODER = "torch.autograd.grad(loss, encoder.x_proj.weight)[0].abs().sum() > 0"


@for_all(seeds(), 0, share=0.1)
def test_retrieval_reads_the_provided_encoder(seed: int) -> None:
    """The retrieval head accepts the states and labels that the provided blocks give."""
    with Case(tabular, seed=seed) as case:
        case.run("tasks = tabular.sample_classification(2, 24, 4, 2, 3, seed)", ENCODER.format(3))
        weights = build(case, "RetrievalClassificationHead(8, 2, 4)", F32)
        case.run(
            ENCODE.format("tasks.context_y"),
            "loss = tabular.class_nll(head(query, context, tasks.context_y, 3).logits, tasks.query_y)",
        )
        query, context, tasks = case.value("as_array(query), as_array(context), tasks")
        logits, _, _ = oracle.retrieval(weights, 2, query, context, tasks.context_y, 3)
        case.close("loss", oracle.class_nll(logits, tasks.query_y), through_layers(F32))
        if seed == 0:  # a drawn task may have one class alone, and then there is nothing to learn
            case.holds(TRAINS_THE_ENCODER, "the loss reaches the encoder")


@for_all(seeds(), 0, share=0.1)
def test_BarHead_reads_the_provided_encoder(seed: int) -> None:
    """The bar head accepts the states and the normalised targets of the provided blocks."""
    borders = [-2.0, -0.5, 0.5, 2.0]
    with Case(tabular, seed=seed) as case:
        case.run("tasks = tabular.sample_regression(2, 7, 4, 2, seed)", ENCODER.format(None))
        weights = build(case, f"BarHead(8, {borders})", F32)
        case.run(
            "y = tabular.normalize_targets(tasks.context_y, tasks.query_y)",
            ENCODE.format("y.context"),
            "loss = head.loss(head(query), y.query)",
        )
        query, y = map(as_array, case.value("query, y.query"))
        wanted = oracle.class_nll(oracle.mlp(weights, query), oracle.bucket(borders, y))
        case.close("loss", wanted, through_layers(F32))
        case.holds(TRAINS_THE_ENCODER, "the loss reaches the encoder")
