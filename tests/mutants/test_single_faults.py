"""Each graded mutant is its one fault: it changes the probes that reach that fault, and no other."""

import json
import tomllib
from importlib import resources
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from headcheck.impl import heads

H = torch.arange(12.0).reshape(2, 3, 2) ** 2
IDS = [[1, 2, 3], [4, 5, 6]]
MASK = [[1, 1, 1], [1, 1, 0]]
UNIT = np.array([[1.0, 0], [0, 1], [-1, 0], [0, -1], [0, 1]])
Y = [1, 1, 0, 0, 1]
HEAD = {"dim": 2, "classes": ["a", "b"], "W": [[0, 0], [1, 2]], "b": [0, -0.5], "threshold": 0.5}


def bert(m):
    return m.BertEncoder(m.BertConfig(7, 4, 4, 2, 1, 8))


def gpt(m):
    return m.GPT(m.GPTConfig(7, 4, 4, 2, 1, 8))


def adapted(m, prefix):
    clf = m.SequenceClassifier(gpt(m), 4, 2)
    m.lora_classifier(clf, 1, 1.0)
    return [name for name, p in clf.named_parameters() if p.requires_grad and name.startswith(prefix)]


def reloaded(m, backbone, arch):
    m.save_classifier(m.SequenceClassifier(backbone, 4, 2), arch, arch)
    return m.load_classifier(arch)[0](IDS)[0]


def exported(m, W):
    m.export_linear_head(HEAD | {"W": W}, "embedder", "head.json")
    return json.loads(Path("head.json").read_text())


def token_loss(m, padding_label):
    return m.TokenClassifier(gpt(m), 4, 2)(IDS, None, MASK, [[0, 1, 0], [1, 1, padding_label]])[1]


# Each probe, with the mutants that must change its outcome.
PROBES = [
    ("", lambda m: [m.pool(H, None, how).tolist() for how in m.POOLS]),
    ("", lambda m: m.pool(H, MASK, "cls")),
    ("s01", lambda m: m.pool(H, MASK, "last")),
    ("s02", lambda m: m.pool(H, MASK, "mean")),
    ("", lambda m: m.pool(H, [[1, 1, 1], [0, 0, 0]], "last")),
    ("", lambda m: m.pool(H, None, "max")),
    ("", lambda m: m.hidden_states(bert(m), IDS, MASK)),
    ("", lambda m: m.hidden_states(bert(m), IDS, None, MASK[:1])),
    ("s03", lambda m: m.hidden_states(bert(m), IDS, None, MASK)),
    ("", lambda m: token_loss(m, -100)),
    ("s04", lambda m: token_loss(m, 0)),
    ("s08", lambda m: m.fit_linear_head(UNIT, Y, "ab", 1.0)["W"]),
    ("s08 m04", lambda m: m.fit_linear_head(UNIT, Y, "ab", 1.0)["b"]),
    ("s05 s08", lambda m: m.fit_linear_head(4 * UNIT, Y, "ab", 1.0)["W"]),
    ("", lambda m: m.fit_linear_head(np.nan * UNIT, Y, "ab", 1.0)),
    ("", lambda m: m.pairwise_reward_loss(torch.ones(2), torch.ones(2))),
    ("s06", lambda m: m.pairwise_reward_loss(torch.ones(2), torch.zeros(2))),
    ("s07", lambda m: adapted(m, "classifier")),
    ("m03", lambda m: adapted(m, "backbone")),
    ("", lambda m: exported(m, [[0, 0], [1, 0.5]])),
    ("s09", lambda m: exported(m, [[0, 0], [1, 0.1]])),
    ("m05", lambda m: m.head_metrics(HEAD, 4 * UNIT, Y)),
    ("s10 m05", lambda m: m.head_metrics(HEAD | {"threshold": 0.7}, UNIT, Y)),
    ("m01 m05", lambda m: m.head_probs(HEAD, [[0, 0]])),
    ("", lambda m: m.RewardHead(gpt(m), 4)(IDS).flatten()),
    ("m02", lambda m: m.RewardHead(gpt(m), 4)(IDS)),
    ("", lambda m: reloaded(m, bert(m), "bert")),
    ("m06", lambda m: reloaded(m, gpt(m), "gpt")),
    ("m07", lambda m: m.SequenceClassifier(gpt(m), 4, 2, "max").pool),
]


def outcome(probe, module):
    try:
        with np.errstate(invalid="ignore"):
            result = probe(module)
    except ValueError:
        return "refused"
    return result.tolist() if hasattr(result, "tolist") else result


@pytest.mark.parametrize("name", [f"s{i:02}" for i in range(1, 11)] + [f"m{i:02}" for i in range(1, 8)])
def test_a_graded_mutant_differs_only_where_its_fault_applies(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = Path(heads.__file__).read_text(encoding="utf-8")
    patch = resources.files("headcheck.mutants").joinpath(f"heads/{name}.toml").read_text(encoding="utf-8")
    for edit in tomllib.loads(patch)["edits"]:
        source = source.replace(edit["old"], edit["new"])
    mutant = ModuleType("heads")
    exec(source, vars(mutant))

    got = [outcome(probe, mutant) for _, probe in PROBES]
    changed = [i for i, (_, probe) in enumerate(PROBES) if got[i] != outcome(probe, heads)]
    assert changed == [i for i, (names, _) in enumerate(PROBES) if name in names.split()]
    if name.startswith("s"):
        assert "refused" not in [got[i] for i in changed]
