"""For s01 to s10: does a generated mutant amount to the same fault? Judged by behaviour, not by text.

Every generated mutant of the faulty function is run on probes that take all of its paths. It is the `same`
fault if all its results equal the curated mutant's; a `part` if each equals the curated mutant's or the
reference's; and `wider` if it has all of the curated mutant's faulty results, and others too.
"""

import ast
import functools
import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from headcheck.course.assignment import load_assignment
from headcheck.gate.finding.candidates import candidates
from headcheck.impl import heads
from headcheck.mutants.operators.source import Source

MANUAL = Path(__file__).parents[2] / "docs" / "guides" / "generated.md"
RANKS = ["same", "part", "wider", "no"]
RANDOM = np.random.default_rng(0)
H = torch.tensor(RANDOM.normal(size=(3, 4, 5)))
IDS = torch.tensor(RANDOM.integers(0, 9, (3, 4)))
RIGHT = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
MASKS = {"none": None, "right": RIGHT, "gaps": torch.tensor([[0, 1, 1, 0], [1, 0, 1, 0], [0, 0, 1, 1]])}
E = RANDOM.normal(size=(30, 3)) * RANDOM.uniform(0.1, 9, (30, 1))
Y = (E[:, 0] + RANDOM.normal(size=30) > 1).astype(int)
HEAD = {"dim": 3, "classes": ["a", "b"], "W": RANDOM.normal(size=(2, 3)), "b": RANDOM.normal(size=2)}


def encoder():
    return heads.BertEncoder(heads.BertConfig(9, 4, 4, 2, 1, 4), rng=1).eval()


def pool(m, _):
    return {(how, name): m.pool(H, mask, how) for how in heads.POOLS for name, mask in MASKS.items()}


def hidden_states(m, _):
    decoder = heads.GPT(heads.GPTConfig(9, 4, 4, 2, 1, 4))
    found = {name: m.hidden_states(encoder(), IDS, IDS % 2, mask) for name, mask in MASKS.items()}
    return found | {"decoder": m.hidden_states(decoder, IDS, None, RIGHT)}


def token_classifier(m, _):
    model, labels = m.TokenClassifier(encoder(), 4, 3, rng=2), torch.where(IDS > 6, -100, IDS % 3)
    return {(name, i): model(IDS, IDS % 2, mask, labels)[i] for name, mask in MASKS.items() for i in (0, 1)}


def fit_linear_head(m, _):
    fits = {iters: m.fit_linear_head(E, Y, ["a", "b"], 0.5, iters, 0.3) for iters in (1, 50)}
    return {(iters, key): value for iters, head in fits.items() for key, value in head.items()}


def pairwise_reward_loss(m, _):
    return {row: m.pairwise_reward_loss(H[row, 0], H[row, 1]) for row in range(3)}


def lora_classifier(m, _):
    found = {}
    for model in (heads.SequenceClassifier(encoder(), 4, 2), heads.RewardHead(encoder(), 4)):
        found[type(model).__name__] = m.lora_classifier(model, 2, 4.0, rng=3)
        found |= {(type(model), name): p.requires_grad for name, p in model.named_parameters()}
    return found


def export_linear_head(m, folder):
    (folder / "head.json").unlink(missing_ok=True)
    m.export_linear_head(HEAD | {"threshold": 0.3}, "model", folder / "head.json", {"auc": 0.1})
    return json.loads((folder / "head.json").read_text())


def head_metrics(m, _):
    metrics = {t: m.head_metrics(HEAD | {"threshold": t}, E, Y) for t in (0.2, 0.35, 0.5, 0.65, 0.8)}
    return {(t, name): value for t, found in metrics.items() for name, value in found.items()}


def equal(a, b):
    a, b = (np.asarray(x.detach() if isinstance(x, torch.Tensor) else x) for x in (a, b))
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return np.allclose(a, b, rtol=1e-12, atol=0) if a.dtype.kind == "f" else np.array_equal(a, b)


@functools.cache
def reference():
    assignment = load_assignment("heads")
    code = Source(assignment.reference)
    return assignment, code, candidates("heads", code)


def observe(name, edits, folder):
    """The probes' results with one definition edited. An exception is no result at all."""
    _, code, _ = reference()
    node = next(n for n in code.tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name == name)
    start, end = code.span(node)
    text = code.source[start:end]
    for edit in sorted(edits, key=lambda edit: -edit.start):
        text = text[: edit.start - start] + edit.text + text[edit.end - start :]
    namespace = dict(vars(heads))
    probe = token_classifier if name == "TokenClassifier" else globals()[name]
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(text, namespace)
            return dict(probe(SimpleNamespace(**namespace), folder))
    except Exception:
        return {}


def rank(right, faulty, found):
    if found.keys() != right.keys():
        return "no"
    symptoms = {key for key in right if not equal(right[key], faulty[key])}
    shared = {key for key in right if equal(found[key], faulty[key])}
    if shared == set(right):
        return "same"
    if shared & symptoms and all(equal(found[key], right[key]) for key in right.keys() - shared):
        return "part"
    return "wider" if symptoms <= shared else "no"


@pytest.mark.parametrize("fault", [f"s{number:02}" for number in range(1, 11)])
def test_the_manual_s_table_is_what_the_mutants_do(fault, tmp_path):
    assignment, _, generated = reference()
    curated = next(mutant for mutant in assignment.mutants if mutant.id == fault)
    name = curated.function
    right, faulty = observe(name, [], tmp_path), observe(name, curated.edits, tmp_path)
    assert right.keys() == faulty.keys() and not all(equal(right[key], faulty[key]) for key in right)

    ranked = [
        (rank(right, faulty, observe(name, [c], tmp_path)), c)
        for c in generated
        if c.function.split(".")[0] == name
    ]
    best = min((found for found, _ in ranked), key=RANKS.index)
    alone = min((found for found, c in ranked if "mutmut" in c.origins), key=RANKS.index)
    row = next(line for line in MANUAL.read_text().splitlines() if line.startswith(f"| {fault} "))
    _, _, _, with_operators, operator, with_mutmut, _ = (cell.strip(" `") for cell in row.split("|"))
    assert (with_operators, with_mutmut) == (best, alone)
    assert f"tensor.{operator}" in {c.operator for found, c in ranked if found == best}
