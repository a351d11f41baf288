"""The golden head against the schema, and its probes against decimal arithmetic and both scorers."""

import json
from decimal import Decimal, localcontext
from importlib.resources import files

from jsonschema import Draft202012Validator
from numpy.testing import assert_allclose

from headcheck.impl import heads as reference
from headcheck.oracles import heads as oracle

GOLDEN = oracle.load_golden()


def decimal_probs(head, embedding):
    with localcontext(prec=60):
        e = [Decimal(x) for x in embedding]
        length = sum(x * x for x in e).sqrt() or 1
        odds = [
            (sum(Decimal(w) * x for w, x in zip(row, e, strict=True)) / length + Decimal(b)).exp()
            for row, b in zip(head["W"], head["b"], strict=True)
        ]
        return [float(each / sum(odds)) for each in odds]


def test_the_head_fits_the_schema():
    schema = json.loads(files("headcheck.impl").joinpath("linear-head.schema.json").read_bytes())
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    assert validator.is_valid(GOLDEN.head)
    assert not validator.is_valid(GOLDEN.head | {"l2": 1.0})


def test_the_stored_probabilities_are_correctly_rounded():
    assert {"zero", "tiny", "huge"} <= set(GOLDEN.names)
    assert [decimal_probs(GOLDEN.head, e) for e in GOLDEN.embeddings.tolist()] == GOLDEN.probs.tolist()


def test_the_oracle_scores_the_probes():
    assert_allclose(oracle.head_probs(GOLDEN.head, GOLDEN.embeddings), GOLDEN.probs, rtol=1e-14)


def test_the_reference_loads_the_head_and_scores_the_probes():
    head = reference.load_linear_head(oracle.GOLDEN_HEAD)
    assert_allclose(reference.head_probs(head, GOLDEN.embeddings), GOLDEN.probs, rtol=1e-14)
