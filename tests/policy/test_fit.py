"""`policy fit` and `policy score`."""

import ast
import csv
import io
import json
import random
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from headcheck.impl.heads import load_linear_head
from headcheck.oracles import policy as oracle
from headcheck.oracles.metrics import threshold_metrics
from headcheck.recipes.policy.fit import default_l2, fit_head
from headcheck.recipes.policy.plot import by_threshold, reliability
from headcheck.support.examples import held_out_split

LABELS = np.arange(200) % 4 == 0
ROWS = np.random.default_rng(0).standard_normal((200, 8)) + 1.2 * LABELS[:, None]
FIT = ("fit", "e.npy", "--labels", "labels.txt", "--model", "m", "--out", "head.json")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("e.npy", ROWS * np.logspace(-200, 200, 200)[:, None])
    Path("labels.txt").write_text("".join("abuse\n" if label else "fine\n" for label in LABELS))
    data = [{"index": i, "embedding": row} for i, row in enumerate(ROWS.tolist())]
    Path("reply.json").write_text(json.dumps({"data": data[::-1], "model": "served"}))


def test_the_head_is_the_oracles_fit_and_its_metrics_are_of_unseen_rows(policy):
    code, out, report = policy(*FIT, "--flag", "ABUSE", "--threshold", 0.3, "--plot", "plot.svg")
    head, (train, held) = (
        load_linear_head("head.json"),
        held_out_split((~LABELS).tolist(), range(200), 0.2, 0),
    )
    expected = oracle.fit_linear_head(
        ROWS[train], LABELS[train], ["fine", "abuse"], report["l2"], threshold=0.3
    )
    assert (code, head["classes"], head["embedding_model"]) == (0, ["fine", "abuse"], "m")
    np.testing.assert_allclose(head["W"], expected["W"], atol=1e-7)
    assert head["metrics"] == pytest.approx(oracle.head_metrics(expected, ROWS[held], LABELS[held]))
    assert (report["train"], report["held_out"], report["metrics"]) == ([120, 40], [30, 10], head["metrics"])
    assert "Flags 'abuse'" in out and "only 10 held out" in out
    assert "Reliability" in Path("plot.svg").read_text()


def test_either_class_can_be_the_flagged_one(policy):
    scores = {}
    for flag in ("abuse", "fine"):
        policy(*FIT, "--flag", flag, "--no-plot")
        scores[flag] = np.array(
            [row["probs"][-1] for row in policy("score", "head.json", "e.npy")[2]["rows"]]
        )
    assert scores["abuse"][LABELS].mean() > 0.7 > 0.2 > scores["abuse"][~LABELS].mean()
    np.testing.assert_allclose(scores["fine"], 1 - scores["abuse"], atol=1e-9)


def test_replies_name_the_model_and_give_the_arrays_head(policy):
    policy(*FIT, "--flag", "abuse", "--no-plot")
    Path("labels.csv").write_text("id;Label\n" + "".join(f"{i};{int(x)}\n" for i, x in enumerate(LABELS)))
    policy("fit", "reply.json", "--labels", "labels.csv", "--flag", 1, "--out", "new/served.json")
    served = load_linear_head("new/served.json")
    assert (served["embedding_model"], served["classes"]) == ("served", ["0", "1"])
    assert Path("new/served.png").read_bytes().startswith(b"\x89PNG")
    code, out, _ = policy("score", "new/served.json", "reply.json")
    header, *table = csv.reader(io.StringIO(out))
    expected = oracle.head_probs(served, ROWS)[:, -1]
    assert (code, header) == (0, ["row", "p(1)", "flagged"])
    assert [float(row[1]) for row in table] == pytest.approx(expected, abs=1e-9)
    assert [row[2] == "true" for row in table] == (expected >= 0.5).tolist()


def test_a_repeated_embedding_is_never_on_both_sides(policy):
    """Each noise row appears at four lengths, so a head that saw one copy would know the others."""
    noise = np.random.default_rng(1).standard_normal((50, 100))
    np.save("e.npy", np.concatenate([noise * length for length in (1, 3, 0.1, 1e9)]))
    Path("labels.txt").write_text("a\nb\n" * 100)
    assert policy(*FIT, "--flag", "a", "--no-plot", "--held-out", 0.5)[2]["metrics"]["auc"] < 0.75


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (FIT, "say with --flag which class is flagged: 'abuse' or 'fine'"),
        ((*FIT, "--flag", "spam"), "the classes of labels.txt are 'abuse' and 'fine'"),
        ((*FIT, "--flag", "abuse", "--labels", "typo.txt"), "line 201: the label 'abuze' is one of 3"),
        ((*FIT, "--flag", "abuse", "--labels", "short.txt"), "200 embeddings, but short.txt has 2 labels"),
        ((*FIT, "--flag", "abuse", "--labels", "lone.txt"), "too few are labelled 'abuse'"),
        ((*FIT, "--flag", "abuse", "--out", "labels.txt/h.json"), "cannot be written: Not a directory"),
        ((*FIT, "--flag", "abuse", "--json", "labels.txt"), "a file that it may replace"),
        ((*FIT, "--flag", "abuse", "--plot", "plot.txt"), "--plot needs"),
        ((*FIT[:2], *FIT[4:], "--flag", "abuse"), "embeddings need --labels"),
        ((*FIT[:4], *FIT[6:], "--flag", "abuse"), "give --model"),
        (("fit", "reply.json", *FIT[2:], "--flag", "abuse"), "from 'served', but --model says 'm'"),
        (("fit", "reply.json", *FIT[2:], "--out", "reply.json"), "a file that it may replace"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(policy, arguments, words):
    Path("typo.txt").write_text(Path("labels.txt").read_text() + "abuze\n")
    Path("short.txt").write_text("abuse\nfine\n")
    Path("lone.txt").write_text("abuse\n" + "fine\n" * 199)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, out, _ = policy(*arguments)
    assert code == 2 and words in out
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("dim", "arguments", "words"),
    [
        (8, ["reply.json"], "of 'example', not of 'served'"),
        (8, ["--model", "other", "e.npy"], "of 'example', not of 'other'"),
        (8, ["--text", "hello", "--model", "other"], "of 'example', not of 'other'"),
        (9, ["e.npy"], "have 8 entries, but"),
        (8, [], "either a file"),
        (8, ["--text", " "], "empty"),
    ],
)
def test_score_refuses_another_model_or_dimension(policy, write_head, dim, arguments, words):
    code, out, _ = policy("score", write_head(dim), *arguments)
    assert code == 2 and words in out


def test_few_rows_give_the_fit_of_the_whole_problem():
    unit = oracle.unit_rows(np.random.default_rng(0).standard_normal((12, 30)))
    unit[3], unit[5] = 0, unit[6]
    head = fit_head(unit, LABELS[:12], ["a", "b"], 0.05, 0.5)
    expected = oracle.fit_linear_head(unit, LABELS[:12], ["a", "b"], 0.05)
    for key in ("dim", "W", "b"):
        np.testing.assert_allclose(head[key], expected[key], atol=1e-8)


def test_the_default_l2_gives_the_same_scores_in_a_narrow_cone():
    wide = oracle.unit_rows(ROWS)
    narrow = np.column_stack([0.1 * wide, np.full(200, np.sqrt(0.99))])
    probs = [
        oracle.head_probs(fit_head(u, LABELS, ["a", "b"], default_l2(u), 0.5), u) for u in (wide, narrow)
    ]
    np.testing.assert_allclose(*probs, atol=1e-8)


def test_the_plots_numbers():
    scores, positive = np.array([0.0, 0.05, 0.5, 0.5, 0.9, 1.0]), np.array([0, 0, 0, 1, 1, 1]) == 1
    curves = by_threshold(scores, positive, np.array([0, 0.5, 1]))
    for name in ("precision", "recall"):
        assert curves[name].tolist() == [threshold_metrics(scores, positive, t)[name] for t in (0, 0.5, 1)]
    assert curves["false positive rate"].tolist() == [1, 1 / 3, 0]
    bins = reliability(scores, positive)
    assert (bins.score.tolist(), bins.share.tolist()) == ([0.025, 0.5, 0.95], [0, 0.5, 1])
    assert (bins.low[1], bins.high[1]) == pytest.approx((0.0945, 0.9055), abs=1e-4)  # Wilson, 1 of 2


def test_texts_are_embedded_by_the_model_that_the_head_names(policy):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import BoW

    SentenceTransformer(modules=[BoW(vocab=["win", "cash", "lunch", "meeting", *"0123456789"])]).save("bow")
    words = {"$\\spam$": "win cash", "ham": "lunch meeting"}
    rows = [f'"{text}\n{i}";{label}' for label, text in words.items() for i in range(10)]
    Path("mail.csv").write_text("Inbox\n\nText;Label\n" + "\n".join(rows), encoding="utf-16")
    code, out, report = policy(
        "fit", "mail.csv", "--model", "./bow", "--flag", "$\\spam$", "--out", "head.json"
    )
    assert (code, report["embedding_model"]) == (0, str(Path("bow").resolve())), out
    Path("bow").rename("moved")
    texts = ("--text", "=win cash", "--text", "lunch")
    assert "--model-path" in policy("score", "head.json", *texts)[1]
    _, out, report = policy("score", "head.json", *texts, "--model-path", "moved")
    assert [row["flagged"] for row in report["rows"]] == [True, False]
    assert ",true,'=win cash\n" in out


def summaries(modules):
    """The first lines of docstrings in Python's own library."""
    paths = (Path(sysconfig.get_path("stdlib"), f"{module}.py") for module in modules.split())
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return random.Random(0).sample(sorted({text.split("\n")[0] for text in texts if text}), 200)


@pytest.mark.full
def test_real_texts_with_a_real_model(policy):
    """Real docstrings, each labelled by the module that it stands in."""
    topics = {
        "network": "ftplib smtplib imaplib poplib socket socketserver ssl http/client http/server",
        "files": "tarfile shutil tempfile gzip bz2 lzma filecmp fileinput glob posixpath _pyio",
    }
    rows = [(text, topic) for topic, modules in topics.items() for text in summaries(modules)]
    with Path("docstrings.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    fit = ("fit", "docstrings.csv", "--model", "sentence-transformers/all-MiniLM-L6-v2", "--flag", "network")
    stiff = policy(*fit, "--out", "stiff.json", "--l2", 1, "--held-out", 0.4, "--no-plot")[2]["metrics"]
    code, _, report = policy(*fit, "--out", "head.json", "--held-out", 0.4)
    texts = ["Open a TLS connection to the mail server.", "Unpack the archive into a folder.", "disk " * 300]
    _, out, scored = policy("score", "head.json", *(f"--text={text}" for text in texts))
    print(f"l2 {report['l2']:.3f}: {report['metrics']}\nl2 1: {stiff}")
    assert (code, report["dim"]) == (0, 384)
    assert report["metrics"]["auc"] > 0.9 and report["metrics"]["ece"] < stiff["ece"]
    assert [row["flagged"] for row in scored["rows"]] == [True, False, False]
    assert "1 of 3 texts go on past the model's 256 tokens" in out
