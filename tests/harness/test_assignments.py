"""An instructor's own assignment: reading it, checking it, and deriving stubs from it."""

import ast

import pytest

from headcheck.course.assignment import load_assignment
from headcheck.course.stubs import stubs
from headcheck.support.errors import UsageError


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_built_in_rule_is_the_contracts():
    heads = load_assignment()
    assert [m.id for m in heads.mutants if m.required] == [f"s{n:02}" for n in range(1, 11)]
    assert [m.id for m in heads.mutants if m.graded and not m.required] == [f"m{n:02}" for n in range(1, 8)]
    assert (heads.threshold, len(heads.decoys)) == (0.8, 3)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("reference.py", "point < end", "end > point", "closed.toml: the patch does not apply"),
        ("reference.py", "def merge(", "def merge((", "reference.py: not valid Python"),
        ("assignment.toml", "threshold", "treshold", "assignment.toml: rule: .*'treshold'"),
        ("assignment.toml", "0.8", "80", "rule.threshold: 80 is greater"),
        ("assignment.toml", "0.8", "nan", "nan"),
        ("assignment.toml", "0.8", "0,8", "assignment.toml: not valid TOML"),
        ("assignment.toml", '"touching"', '"touchng"', "'touchng', which matches no mutant"),
        ("assignment.toml", '"decoys"', '"gone"', "decoys names 'gone', which does not exist"),
        ("assignment.toml", "format = 1", "format = 2", "needs a newer headcheck"),
        ("assignment.toml", "format = 1", 'extends = "."', "extends itself"),
        ("assignment.toml", 'module = "intervals"', "", "module is missing"),
    ],
)
def test_a_mistake_names_its_file_and_cause(example, file, old, new, message):
    edit(example / file, old, new)
    with pytest.raises(UsageError, match=message):
        load_assignment(example)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_the_same_assignment(example, intervals, encoding):
    for path in [*example.rglob("*.toml"), *example.rglob("*.py")]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_assignment(example).fingerprint == intervals.fingerprint


def test_the_example_is_sound(cli, example):
    code, out, _ = cli("assignment", example)
    assert (code, out.count("ok  "), out.splitlines()[-1]) == (0, 6, "intervals is ready to hand out.")


def test_a_weak_model_suite_a_wrong_decoy_and_a_broken_mutant_are_named(cli, example):
    edit(example / "test_model.py", "def test_covers", "def skip_covers")
    edit(example / "decoys" / "by_points.py", "start < end", "start <= end")
    edit(example / "mutants" / "nested.toml", 'new = "end"', 'new = "end("')
    code, out, _ = cli("assignment", example)
    assert code == 1
    assert "FAIL  the model suite passes on decoy by_points\n      test_refusals" in out
    assert "closed (the end is held): uncovered" in out
    assert "cannot be imported: SyntaxError" in out


def test_a_mutant_that_cannot_be_imported_is_our_error_and_no_kill(cli, example, folder):
    edit(example / "mutants" / "closed.toml", "start <= point < end", "Interval = tuple[int, int]")
    suite = folder("def test_a(): assert intervals.merge([]) == []")
    code, out, err = cli("mutate", suite, "--assignment", example)
    assert (code, "0 of 6" in out) == (3, True)
    assert "no verdict: mutant closed cannot be imported: NameError" in err


def test_stubs_keep_signatures_and_drop_the_answer():
    reference = '''
import functools, math
from dataclasses import dataclass
_Pair = tuple[int, int]
_SECRET = 42

@dataclass
class Point:
    x: int
    def norm(self) -> float: return math.sqrt(self._square())
    def _square(self): return self.x * _SECRET

@functools.cache
def area(
    pair: _Pair,  # multiply them
) -> int:
    # the trick
    """Its area."""
    return pair[0] * pair[1]
'''
    text, module = stubs(reference, ("Point", "area")), {}
    exec(text, module)
    assert not any(word in text for word in ("math", "_SECRET", "_square", "multiply", "trick", "cache"))
    assert module["area"].__doc__ == "Its area."
    with pytest.raises(NotImplementedError, match=r"Point\.norm"):
        module["Point"](1).norm()


def test_the_stubs_of_heads_have_no_body():
    heads = load_assignment()
    functions = [
        n for n in ast.walk(ast.parse(stubs(heads.reference, heads.public))) if isinstance(n, ast.FunctionDef)
    ]
    assert len(functions) > 15
    assert all(isinstance(f.body[-1], ast.Raise) and len(f.body) <= 2 and f.returns for f in functions)


@pytest.mark.parametrize(
    ("change", "is_the_same"),
    [
        ("[points]\ntests = 1\nimplementation = 2", True),
        ("[points]\ntests = 0", False),
        ("[points]\nimplementation = 0", False),
        ("example = 'other.py'", False),
    ],
)
def test_a_recorded_check_stands_only_while_it_would_come_out_the_same(change, is_the_same, tmp_path):
    (tmp_path / "base.toml").write_text("extends = 'heads'\n[points]\ntests = 60\nimplementation = 40")
    (tmp_path / "changed.toml").write_text(f"extends = 'base.toml'\n{change}")
    (tmp_path / "other.py").write_text("def test_given(): assert 1 + 1")
    before, after = (load_assignment(tmp_path / name).fingerprint for name in ("base.toml", "changed.toml"))
    assert (before == after) is is_the_same
