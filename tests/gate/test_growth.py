"""Large and deep Python: the same mutants from less work, or a refusal by name."""

import pytest

from headcheck.gate.finding import adapter, effects
from headcheck.gate.finding.candidates import candidates
from headcheck.mutants.operators.source import Source

SHAPES = {
    "literal": lambda n: "TABLE = {\n" + "".join(f"    'k{i}': {i},\n" for i in range(n)) + "}\n",
    "call": lambda n: (
        "def f():\n    return dict(\n" + "".join(f"        k{i}=x.a{i},\n" for i in range(n)) + "    )\n"
    ),
    "function": lambda n: "def f(a):\n" + "".join(f"    a = a + {i}\n" for i in range(n)) + "    return a\n",
    "match": lambda n: (
        "def f(a):\n    match a:\n" + "".join(f"        case {i}:\n            g()\n\n" for i in range(n))
    ),
}


def chain(branches):
    rest = "".join(f"    elif a is b{i}:\n        return a\n" for i in range(branches))
    return f"def f(a):\n    if a:\n        return a + 1\n{rest}"


@pytest.mark.parametrize("shape", SHAPES)
def test_working_on_parts_gives_the_mutants_of_the_whole(shape, monkeypatch):
    source = SHAPES[shape](12)
    whole = candidates("m", Source(source))
    monkeypatch.setattr(effects, "MAX_NODES", 10)
    monkeypatch.setattr(adapter, "WIDE", 2)
    assert candidates("m", Source(source)) == whole


@pytest.mark.parametrize("shape", SHAPES)
def test_the_text_parsed_and_compared_grows_linearly(shape, monkeypatch):
    handled = []
    for module, name in ((effects, "_meaning"), (adapter, "_difference")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *texts, real=real: handled.append(len(texts[0])) or real(*texts)
        )
    monkeypatch.setattr(effects, "MAX_NODES", 100)

    def work(size):
        handled.clear()
        candidates("m", Source(SHAPES[shape](size)))
        return sum(handled)

    assert work(180) < 3.5 * work(60)


@pytest.mark.full
def test_a_long_chain_of_branches_is_mutated_and_run(project):
    test = "from m import f\ndef test():\n    assert f(1) == 2\n"
    project.write({"m.py": chain(330), "test_m.py": test, "pytest.ini": ""})
    assert project.command("--source", "m.py", "--list") == 0
    lines = project.out.splitlines()
    ids = [line.split()[2] for line in (lines[2], lines[-1])]
    report = project.report("--source", "m.py", *(f"--only={id}" for id in ids))
    assert [entry["status"] for entry in report["mutants"]] == ["killed", "uncovered"]


@pytest.mark.parametrize(
    "source",
    [chain(600), "x = " + " + ".join("a" * 5000), "x = " + " or ".join("a" * 5000), "x = " + "'a' " * 4000],
    ids=["branches", "sum", "alternatives", "strings"],
)
def test_what_is_deeper_is_refused_by_name(project, source):
    assert project.write({"m.py": source, "pytest.ini": ""}).command("--source", "m.py", "--list") == 2
    assert "m.py" in project.err and "exclude" in project.err and "RecursionError" not in project.err
