"""The real Go program. These skip without Go, unless HEADCHECK_REQUIRE_GO is set, as it is in CI."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from headcheck.oracles.golden import GOLDEN_HEAD, load_golden

SOURCE = Path(__file__).parents[2] / "examples" / "go-scorer"


def tool(*command, folder=SOURCE):
    if not shutil.which(command[0]):
        give_up = pytest.fail if os.environ.get("HEADCHECK_REQUIRE_GO") else pytest.skip
        give_up(f"{command[0]} is not on PATH: install Go to test examples/go-scorer")
    variables = os.environ | {"CGO_ENABLED": "0", "GOFLAGS": "-buildvcs=false", "GOTOOLCHAIN": "local"}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(folder, into):
    tool("go", "build", "-o", into / "scorer.exe", ".", folder=folder)
    return into / "scorer.exe"


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return build(SOURCE, tmp_path_factory.mktemp("go"))


def test_it_is_formatted_vetted_and_has_no_dependency():
    assert tool("gofmt", "-d", ".") == ""
    tool("go", "vet", ".")
    assert tool("go", "list", "-m", "all").split() == ["go-scorer"]


@pytest.mark.parametrize("dim", [None, 384], ids=["golden", "fitted"])
def test_it_conforms(policy, write_head, scorer, dim):
    code, out, report = policy("conform", write_head(dim) if dim else GOLDEN_HEAD, "--", scorer, "{head}")
    assert code == 0, out
    assert {"zero", "tiny", "huge", "near-threshold", "tie"} < {row["kind"] for row in report["kinds"]}


def test_conform_catches_it_when_it_skips_normalising(policy, write_head, tmp_path):
    source = Path(shutil.copytree(SOURCE, tmp_path / "faulty"), "head.go")
    assert source.read_text().count("u := unit(embedding)") == 1
    source.write_text(source.read_text().replace("u := unit(embedding)", "u := embedding"))
    code, _, report = policy("conform", write_head(), "--", build(source.parent, tmp_path), "{head}")
    causes = {row["kind"]: row["cause"] for row in report["kinds"] if row["cause"]}
    assert (code, list(causes)) == (1, ["scaled", "small", "tiny", "huge", "mixed"])
    assert all("skips normalising" in cause for cause in causes.values())


def test_it_gives_the_golden_probabilities(scorer):
    golden = load_golden()
    lines = "\r\n".join(map(json.dumps, golden.embeddings.tolist()))
    out = subprocess.check_output([scorer, GOLDEN_HEAD], input=lines, text=True)
    probs = [json.loads(line)["probs"] for line in out.splitlines()]
    np.testing.assert_allclose(probs, golden.probs, rtol=0, atol=1e-12)


def test_it_reads_a_line_over_64_kib(scorer, write_head):
    line = json.dumps([1 / 3] * 4096)
    assert "probs" in json.loads(subprocess.check_output([scorer, write_head(4096)], input=line, text=True))


@pytest.mark.parametrize(
    ("changes", "line", "words"),
    [
        ({}, "[1, 2, 3]", "line 1: the embedding has 3 entries"),
        ({}, "[1, null]", "null is not a number"),
        ({"threshold": None}, "[1, 2]", "threshold"),
        ({"W": [[0, 0], [1]]}, "[1, 2]", "a row of W has 1"),
        ({"temperature": 2}, "[1, 2]", "unknown field"),
    ],
)
def test_it_refuses_what_it_cannot_score(scorer, write_head, changes, line, words):
    done = subprocess.run([scorer, write_head(2, **changes)], input=line, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
