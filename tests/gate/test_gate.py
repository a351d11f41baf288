"""What decides the exit code: the threshold, the two lists, changes since a commit, and shards."""

import json

import pytest

from headcheck.gate.finding.since import changed_tests

QUICK = "--no-explain"


@pytest.fixture
def weak(calc):
    """`a / b` survives, and `a - b` is killed."""
    calc.edit("test_times.py", "== 6", "> 0")
    return calc


def test_threshold_equivalents_and_baseline(weak):
    found = weak.mutants(QUICK)
    killed, alive = found["return a - b"]["id"], found["return a / b"]["id"]
    assert weak.code == 1
    assert [weak.command(QUICK, "--fail-under", score) for score in ("0.5", "50%", "0.51", "51")] == [
        0,
        0,
        1,
        1,
    ]

    def with_equivalents(*ids):
        weak.write({"../e.toml": "".join(f'"{id}" = "a reason"\n' for id in ids)})
        return weak.report(QUICK, "--equivalents", "../e.toml")

    assert with_equivalents(alive)["score"] == 1 and weak.code == 0
    for stale, reason in ((killed, "killed"), ("calc.add:00000000", "gone"), ("removed.f:00000000", "gone")):
        assert with_equivalents(alive, stale)["stale"] == [
            {"id": stale, "list": "equivalents", "reason": reason}
        ]
        assert weak.code == 1 and f"STALE  {stale}" in weak.out

    assert weak.command(QUICK, "--baseline", "known.txt", "--update-baseline") == 0
    (line,) = (weak.root / "known.txt").read_text().splitlines()[1:]
    assert line.startswith(f"{alive}  # return a / b  ~")
    weak.edit("calc.py", "def add", "# Lines move.\n\ndef add")
    assert weak.command(QUICK, "--baseline", "known.txt") == 0
    assert weak.command(QUICK, "--baseline", "known.txt", "--fail-under", "0.9") == 1
    weak.edit("calc.py", "# Lines move.", "def negate(a):\n    return -a")
    assert weak.report(QUICK, "--baseline", "known.txt")["problems"] == ["1 new survivor"]


def test_show_prints_a_mutant_and_only_runs_it_afresh(calc):
    (entry,) = calc.report("--only", "calc.add")["mutants"]
    assert calc.command("--show", entry["id"]) == 0
    assert "-    return a + b\n  +    return a - b" in calc.out
    again = calc.report("--only", entry["id"])
    assert again["mutants"] == [entry] and again["reused"] == 0


def test_shards_merge_into_the_whole_run(weak):
    files = [weak.root / f"shard-{k}.json" for k in (1, 2, 3)]
    for k, file in enumerate(files, 1):
        assert weak.command(QUICK, "--shard", f"{k}/3", "--fail-under", "0.6", "--json", file) == 0
    merged, whole = weak.report("--merge", *files), weak.report(QUICK, "--fail-under", "0.6")
    assert merged | {"reused": 0} == whole | {"reused": 0} and not merged["passed"]

    assert weak.command("--merge", *files[:2]) == 2 and "shard 3/3" in weak.err
    assert weak.command("--merge", *files, files[0]) == 2 and "both shard 1/3" in weak.err
    other = json.loads(files[0].read_text())
    files[0].write_text(json.dumps(other | {"scope": other["scope"] | {"digest": "another commit"}}))
    assert weak.command("--merge", *files) == 2 and "different code" in weak.err


def test_since_takes_changed_lines_and_the_kills_of_deleted_tests(calc):
    calc.commit()
    assert calc.statuses("--since", "HEAD") == {} and calc.code == 0
    calc.edit("calc.py", "a + b", "b + a")
    assert calc.statuses("--since", "HEAD") == {"return b - a": "killed"}
    (calc.root / "test_times.py").unlink()
    assert calc.statuses("--since", "HEAD") == {"return b - a": "killed", "return a / b": "uncovered"}
    assert calc.command("--since", "no-such-branch") == 2 and "fetch-depth" in calc.err


@pytest.mark.full
def test_since_takes_the_kills_of_weakened_tests_and_helpers(calc):
    calc.write({"conftest.py": "import pytest\n@pytest.fixture\ndef b():\n    return 3\n"})
    calc.write(
        {"test_add.py": "import calc\ndef test_add(b):\n    assert calc.add(2, b) == 2 + b\n"}
    ).commit()
    calc.edit("test_times.py", "== 6", "> 0")
    assert calc.statuses("--since", "HEAD", QUICK) == {"return a / b": "survived"}
    calc.git("commit", "-am", "Weaken")
    calc.edit("conftest.py", "return 3", "return 0")
    assert calc.statuses("--since", "HEAD", QUICK) == {"return a - b": "survived"}


@pytest.mark.full
def test_since_works_in_a_subfolder_with_renamed_and_new_files(calc):
    calc.git("init", "..")
    calc.git("add", ".")
    calc.git("commit", "-m", "Start")
    calc.git("mv", "test_times.py", "test_product.py")
    calc.write({"new é.py": "def f(a):\n    return -a\n"})
    found = calc.statuses("--source", ".", "--since", "HEAD")
    assert found["return +a"] == "uncovered" and "return a - b" not in found
    calc.edit("test_product.py", "== 6", "> 0")
    assert calc.statuses("--since", "HEAD", QUICK) == {"return a / b": "survived"}


OLD = "import m\nK = 1\ndef test_a(): f(1)\nclass TestB:\n    def test_b(self): f(2)\n"


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("import os\n" + OLD + "# why\ndef test_c(): f(3)\n", set()),
        (OLD.replace("f(2)", "f(0)"), {"t.py::TestB::test_b"}),
        (OLD.replace("def test_a", "@skip\ndef test_a"), {"t.py::test_a"}),
        (OLD + "def test_a(): pass\n", {"t.py::test_a"}),
        (OLD.replace("K = 1", "K = 2"), {"t.py"}),
        (OLD + "pytestmark = skip\n", {"t.py"}),
    ],
)
def test_which_tests_a_change_puts_in_doubt(new, expected):
    assert changed_tests("t.py", OLD.encode(), new.encode()) == expected


def test_a_second_gate_has_its_settings_in_another_file(calc):
    calc.write(
        {
            "gates/add.toml": '[tool.headcheck]\nsource = "calc.py"\ntests = "test_add.py"',
            "gates/empty.toml": "",
        }
    )
    found = calc.statuses(QUICK, "--config", "gates/add.toml", "--operators", "mutmut")
    assert found == {"return a - b": "killed", "return a / b": "uncovered"}
    assert calc.command("--config", "gates/empty.toml") == 2 and "no [tool.headcheck]" in calc.err
    assert calc.command("--config", "gates/none.toml") == 2 and "none.toml: no such file" in calc.err
