"""`export_linear_head` and `load_linear_head`."""

import math
from itertools import product
from typing import Any

import numpy as np
from hypothesis import strategies as st

import heads
from headcheck.oracles import heads as oracle
from headcheck.properties.case import Case, for_all
from headcheck.properties.strategies import linear_head, linear_heads, normal
from headcheck.properties.tolerances import POLICY

HEAD = linear_head(normal(0, 2, 3) / 3, normal(1, 2) / 7, threshold=0.1 + 0.2)
AWKWARD = linear_head(
    [[5e-324, -1.7976931348623157e308], [-0.0, 1e-310], [0.1 + 0.2, 1e22], [2.0, 123456789.12345679]],
    [1e-300 / 3, -0.0, 1 + 2**-52, -1e300 / 7],
    threshold=1 - 2**-53,
)
METRICS = {"auc": 7 / 12, "ece": 1e-5 / 3, "rows": 12.0}
EXPORT = "heads.export_linear_head(head, 'model', tmp / 'head.json'{})"
WRITTEN = "json.loads((tmp / 'head.json').read_bytes())"
WRITE = "(tmp / 'head.json').write_bytes(json.dumps(document, ensure_ascii=False).encode())"
LOAD = "heads.load_linear_head(tmp / 'head.json')"
WRONG_SHAPES: list[dict[str, Any]] = [
    {"dim": 2},
    {"dim": 4},
    {"classes": ["a", "b", "c"]},
    {"W": [[1.0] * 3] * 3, "b": [0.0] * 3},
    *({"W": np.ones(shape).tolist()} for shape in [(3, 3), (1, 3), (2, 2), (2, 4), (3, 2), (6,), (2, 3, 1)]),
    *({"b": np.ones(shape).tolist()} for shape in [(3,), (1,), (0,), (), (2, 1), (1, 2)]),
    {"W": [[1.0] * 3, [1.0] * 2]},
    {"W": [[1.0] * 3, [1.0] * 4]},
]
fine_heads = linear_heads().map(lambda head: head | {"W": head["W"] / 3, "b": head["b"] * 1e-7 / 7})


def document(head: dict[str, Any], model: str = "model") -> dict[str, Any]:
    weights = {name: np.asarray(head[name], dtype=np.float64).tolist() for name in ("W", "b")}
    described = {"dim": head["dim"], "classes": list(head["classes"]), "threshold": head["threshold"]}
    return {"embedding_model": model, **described, **weights}


def check_bits(case: Case, source: str, head: dict[str, Any]) -> None:
    for name in ("W", "b", "threshold"):
        case.close(f"{source}[{name!r}]", head[name])
        case.close(f"np.signbit(as_array({source}[{name!r}]))", np.signbit(head[name]))


def test_export_linear_head_writes_exactly_the_schemas_keys() -> None:
    """Writes JSON with exactly `embedding_model`, an integer `dim`, `classes`, `W`, `b` and `threshold`."""
    extras: list[dict[str, Any]] = [
        {},
        {"l2": 0.5},
        {"embedding_model": "older", "metrics": {"auc": 0.5}, "note": "mine"},
    ]
    for extra in extras:
        with Case(heads, head=HEAD | extra) as case:
            case.make_folder()
            case.run(EXPORT.format(""), f"written = {WRITTEN}")
            case.equal("sorted(written)", sorted(document(HEAD)))
            case.equal("written", document(HEAD))
            case.equal("type(written['dim']).__name__", "int")


def test_export_linear_head_writes_metrics_when_given() -> None:
    """The JSON has `metrics` when given, and every number reads back as the same float64."""
    for metrics in (METRICS, {"auc": np.float64(2) / 3, "recall": 0.0}, {}):
        with Case(heads, head=HEAD, metrics=metrics) as case:
            case.make_folder()
            case.run(EXPORT.format(", metrics"))
            case.equal(WRITTEN, document(HEAD) | {"metrics": metrics})


@for_all(
    fine_heads, HEAD, AWKWARD, linear_head([[0], [1]], [0, 0], 0.0), HEAD | {"threshold": 1.0}, share=0.6
)
def test_export_linear_head_numbers_read_back_the_same(head: dict[str, Any]) -> None:
    """Every number reads back as the same float64."""
    with Case(heads, head=head) as case:
        case.make_folder()
        case.run(EXPORT.format(""), f"written = {WRITTEN}")
        case.equal("written", document(head))
        check_bits(case, "written", head)


def test_export_linear_head_takes_every_form() -> None:
    """Paths are `str` or `Path`, `W` and `b` may be lists, and what was given is left unchanged."""
    lists = HEAD | {"W": HEAD["W"].tolist(), "b": HEAD["b"].tolist(), "classes": tuple(HEAD["classes"])}
    narrow = HEAD | {"W": HEAD["W"].astype(np.float32), "b": HEAD["b"].astype(np.float32)}
    for head, path in product([HEAD | {"l2": 0.5}, lists, narrow], ["tmp / 'v1.head'", "str(tmp / 'head')"]):
        with Case(heads, head=head, metrics=METRICS) as case:
            case.make_folder()
            case.run(f"heads.export_linear_head(head, 'model', {path}, metrics)")
            case.equal(f"json.loads(Path({path}).read_bytes())", document(head) | {"metrics": METRICS})
            case.close(f"heads.load_linear_head({path})['W']", head["W"])
            case.unchanged("head", "metrics")


def test_export_linear_head_creates_missing_folders() -> None:
    """`export_linear_head` creates the folders of `path` that are missing."""
    for path in ("tmp / 'heads' / 'head.json'", "str(tmp / 'models' / 'v1' / 'head.json')"):
        with Case(heads, head=HEAD) as case:
            case.make_folder()
            case.run(f"heads.export_linear_head(head, 'model', {path})")
            case.equal(f"json.loads(Path({path}).read_bytes())", document(HEAD))


names = st.text('aZ0/-_."\\é拒😀', min_size=1, max_size=6)


@for_all(
    st.lists(names, min_size=3, max_size=3, unique=True), ["Org/Modèle v1", 'Say "no"\\', "拒否"], share=0.2
)
def test_export_linear_head_keeps_names_as_given(given: list[str]) -> None:
    """The JSON holds the given `embedding_model` and `classes`, in place of whatever the file held."""
    head = HEAD | {"classes": given[1:]}
    with Case(heads, head=head, model=given[0]) as case:
        case.make_folder()
        case.run(
            "heads.export_linear_head(head, 'older' * 50, tmp / 'head.json', {'auc': 0.5})",
            "heads.export_linear_head(head, model, tmp / 'head.json')",
        )
        case.equal(WRITTEN, document(head, given[0]))


def test_export_linear_head_refuses_an_empty_model_name() -> None:
    """`export_linear_head` refuses an empty model name."""
    for head in (HEAD, HEAD | {"embedding_model": "older"}):
        with Case(heads, head=head) as case:
            case.make_folder()
            case.refuses("heads.export_linear_head(head, '', tmp / 'head.json')")


def test_export_linear_head_refuses_shapes_that_do_not_match() -> None:
    """`export_linear_head` refuses shapes that do not match `classes` and `dim`."""
    for wrong in WRONG_SHAPES:
        with Case(heads, head=HEAD | wrong) as case:
            case.make_folder()
            case.refuses(EXPORT.format(""))


def test_export_linear_head_refuses_a_non_finite_weight() -> None:
    """`export_linear_head` refuses a non-finite weight."""
    for value, name, place in product([math.nan, math.inf, -math.inf], ["W", "b"], [0, -1]):
        weights = HEAD[name].copy()
        weights.flat[place] = value
        with Case(heads, head=HEAD | {name: weights}) as case:
            case.make_folder()
            case.refuses(EXPORT.format(""))


@for_all(
    fine_heads.map(document),
    document(HEAD),
    document(AWKWARD) | {"metrics": METRICS},
    document(HEAD | {"classes": ["très bien", "拒否"], "threshold": 0.0}, "Org/Modèle") | {"metrics": {}},
    {"embedding_model": "m", "dim": 1, "classes": ["a", "b"], "W": [[0], [2]], "b": [0, -1], "threshold": 1},
    share=0.4,
)
def test_load_linear_head_returns_the_document(stored: dict[str, Any]) -> None:
    """`load_linear_head` returns that document, `W` and `b` as float64 arrays."""
    with Case(heads, document=stored) as case:
        case.make_folder()
        case.run(WRITE, f"head = {LOAD}")
        for name in ("W", "b"):
            case.equal(
                f"isinstance(head[{name!r}], np.ndarray), str(head[{name!r}].dtype)", (True, "float64")
            )
        case.equal("{**head, 'W': head['W'].tolist(), 'b': head['b'].tolist()}", stored)
        check_bits(case, "head", stored)


def test_load_linear_head_reads_the_file_as_it_is_now() -> None:
    """`load_linear_head` returns that document: an exported head scores as it did before."""
    golden = oracle.load_golden()
    with Case(heads, head=golden.head, embeddings=golden.embeddings[:3], document=document(HEAD)) as case:
        case.make_folder()
        case.run(WRITE, LOAD, EXPORT.format(""))
        case.close(f"heads.head_probs({LOAD}, embeddings)", golden.probs[:3], POLICY)


def test_load_linear_head_refuses_wrong_shapes() -> None:
    """`load_linear_head` refuses wrong shapes."""
    for wrong in WRONG_SHAPES:
        with Case(heads, document=document(HEAD) | wrong) as case:
            case.make_folder()
            case.run(WRITE)
            case.refuses(LOAD)
