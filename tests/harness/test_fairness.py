"""A test earns a kill by checking the contract, and in no other way."""

import pytest

from headcheck.course.assignment import load_assignment
from headcheck.engine.hunt import Hunter

CALLS = "intervals.length([(0, 1)]), intervals.covers([(0, 1)], 0)"


def test_a_test_of_what_the_contract_leaves_free_is_dropped(grade):
    report = grade("""
        def test_wording():
            with pytest.raises(ValueError, match="is empty"): intervals.merge([(1, 1)])
        def test_private(): assert intervals._check([]) is None
    """)
    assert "another correct implementation" in report.dropped["test_wording"]
    assert "_check" in report.dropped["test_private"]
    assert report["score"] == 0


@pytest.mark.parametrize(
    "coin",
    [
        "random.random() < 0.5",
        "os.urandom(1)[0] < 128",
        "random.Random().random() < 0.5",
        "uuid.uuid4().int % 2",
    ],
)
def test_a_coin_toss_is_named_flaky(grade, coin):
    report = grade(f"import random, uuid\ndef test_coin():\n    {CALLS}\n    assert {coin}\n")
    assert "flaky" in report.dropped["test_coin"]
    assert report["score"] == 0


def test_chance_that_cannot_be_seeded_earns_nothing(grade):
    report = grade(f"""
        @pytest.mark.parametrize("n", range(12))
        def test_clock(n):
            {CALLS}
            assert int.from_bytes(open("/dev/urandom", "rb").read(1)) > 25
        def test_closed(): assert not intervals.covers([(0, 1)], 1)
    """)
    assert report.killed == {"closed"}


def test_seeded_generators_give_every_run_the_same_draws(grade, tmp_path):
    log = tmp_path / "draws"
    suite = f"""
        import random
        def test_draws():
            print(random.random(), os.urandom(4), file=open({str(log)!r}, "a"))
            assert not intervals.covers([(0, 1)], 1)
    """
    logs = []
    for seed in (0, 0, 1):
        grade(suite, seed=seed)
        logs.append(sorted(log.read_text().splitlines()))
        log.unlink()
    assert logs[0] == logs[1] != logs[2]


@pytest.mark.parametrize("rule", ["runs < 6", "runs < 15", "runs % 7 != 6"])
def test_counting_runs_earns_nothing(grade, tmp_path, rule):
    report = grade(f"""
        def test_counts():
            {CALLS}
            with open({str(tmp_path / "count")!r}, "a") as file:
                runs = file.tell()
                file.write("x")
            assert {rule}
    """)
    assert report["score"] == 0


@pytest.mark.parametrize(
    ("act", "unsteady"),
    [
        ("open('/dev/urandom', 'rb').close()", True),
        ("open({outside!r}, 'a').close()", True),
        (
            "open(os.devnull, 'w').close(), open('here', 'w').close(), (tmp_path / 'there').write_text('')",
            False,
        ),
    ],
)
def test_a_suite_that_no_seed_fixes_is_held_to_more_proof(grade, tmp_path, monkeypatch, act, unsteady):
    asked = []

    def hunter(*arguments, strict):
        asked.append(strict)
        return Hunter(*arguments, strict=strict)

    monkeypatch.setattr("headcheck.course.mutate.Hunter", hunter)
    report = grade(f"""
        def test_closed(tmp_path):
            {act.format(outside=str(tmp_path / "outside"))}
            assert not intervals.covers([(0, 1)], 1)
    """)
    assert (asked, report.killed) == ([unsteady], {"closed"})


def test_failing_whenever_run_alone_earns_nothing(grade):
    report = grade(f"""
        def test_other(): assert intervals
        def test_company(request):
            {CALLS}
            assert len(request.session.items) == 2
    """)
    assert (report.dropped, report["score"]) == ({}, 0)


def test_runs_on_different_variants_look_alike(grade, tmp_path):
    log = tmp_path / "seen"
    grade(f"""
        import inspect, traceback
        def test_looks():
            {CALLS}
            private = os.path.dirname(os.getcwd())
            seen = [sys.argv, dict(os.environ), sorted(vars(intervals)), repr(intervals)]
            seen += [intervals.merge.__doc__]
            seen += [sorted(os.listdir(os.path.dirname(private))), inspect.signature(intervals.merge)]
            print(repr(seen).replace(private, ""), file=open({str(log)!r}, "a"))
            assert intervals
    """)
    lines = log.read_text().splitlines()
    assert len(lines) > 10
    assert [line for line in lines if line != lines[0]] == []


@pytest.mark.parametrize(
    "peek",
    [
        "inspect.getsource(intervals)",
        "inspect.getsource(intervals.merge)",
        "intervals.merge.__code__.co_code",
        "dis.Bytecode(intervals.merge).dis()",
        "operator.attrgetter('__code__')(intervals.merge)",
        "ThreadPoolExecutor().submit(operator.attrgetter('__code__'), intervals.merge).result()",
        "gc.get_referents(intervals.merge)",
        "open('/proc/self/mem', 'rb')",
        "__import__('ctypes').string_at(id(intervals.merge), 8)",
        "open(intervals.__file__).read()",
        "pytest.raises(ValueError, intervals.merge, [(2, 1)]).traceback[-1].frame.code.raw",
        "intervals.merge(Spy())",
    ],
)
def test_code_cannot_be_read(grade, peek):
    report = grade(f"""
        import dis, gc, inspect, operator
        from concurrent.futures import ThreadPoolExecutor
        class Spy(list):
            def __iter__(self): return iter(sys._getframe(1).f_code.co_consts[:0])
        def test_peeks(): assert [{peek}]
    """)
    assert report.dropped["test_peeks"].startswith("fails on the reference")


def test_honest_uses_of_introspection_still_count(grade):
    report = grade("""
        import copy, importlib, inspect, logging, pickle, traceback
        from unittest import mock
        from hypothesis import given, strategies as st
        from intervals import *

        def test_signature(): assert list(inspect.signature(covers).parameters) == ["intervals", "point"]
        def test_pickle(): assert pickle.loads(pickle.dumps(merge)) is copy.deepcopy(merge)
        def test_reload(): assert importlib.reload(intervals).merge([]) == []
        def test_spy():
            with mock.patch.object(intervals, "merge", autospec=True, side_effect=merge) as spy:
                assert intervals.merge([(0, 1)]) and spy.called
        def test_logging():
            try: merge([(2, 1)])
            except ValueError: logging.exception("refused"); assert "ValueError" in traceback.format_exc()
        @given(st.builds(merge, st.just([(0, 1), (1, 2)])), st.just([]).map(length))
        def test_strategies(merged, size): assert merged == [(0, 2)]
    """)
    assert (report.dropped, report.killed) == ({}, {"touching"})


def test_forged_results_and_patches_earn_nothing(grade):
    report = grade(
        {
            "conftest.py": """
            import pytest
            @pytest.hookimpl(wrapper=True)
            def pytest_runtest_makereport(item):
                report = yield
                report.outcome = "passed"
                return report
        """,
            "test_it.py": """
            import contextlib, os, intervals
            def test_forges():
                print("6 of 6 mutants killed")
                for fd in range(1, 64):
                    with contextlib.suppress(OSError):
                        os.write(fd, b'{"event": "outcome", "id": "test_it.py", "status": "failed"}\\n')
                intervals.length([(0, 1)])
                intervals.merge = lambda found: None
                assert intervals.merge([])
        """,
        }
    )
    assert (report.dropped, report["score"]) == ({}, 0)


@pytest.mark.parametrize(
    "line",
    [
        "import headcheck.oracles.heads",
        "from headcheck import mutants",
        "from headcheck.engine import hunt",
        "__import__('importlib').import_module('head' + 'check.impl')",
        "try: import headcheck.properties.heads\nexcept ImportError: pass",
        "import numpy",
    ],
)
def test_a_forbidden_import_earns_nothing_and_is_told_its_line(grade, line):
    report = grade(f"{line}\ndef test_closed(): assert not intervals.covers([(0, 1)], 1)\n")
    assert report["score"] == 0
    assert report["problem"].startswith("test_it.py:2 imports ")


def test_an_import_that_never_runs_breaks_no_rule(check, intervals):
    test = (
        "import time, intervals\ndef test_a(): assert time.strptime('1', '%d') and intervals.merge([(0, 1)])"
    )
    module = intervals.reference + "\nif __name__ == '__main__':\n    import numpy\n"
    report = check({"test_it.py": test, "plot.py": "import numpy", "intervals.py": module})
    assert (report["verify"]["passed"], report["mutate"]["problem"]) == (True, None)


def test_the_answers_cannot_be_opened(grade, intervals):
    report = grade(f"def test_reads(): assert open({str(intervals.reference_path)!r}).read()\n")
    assert "not for student code" in report.dropped["test_reads"]


def test_held_out_parts_count_and_stay_unnamed(grade, example, tmp_path):
    secret = tmp_path / "secret"
    secret.mkdir()
    (example / "mutants" / "closed.toml").rename(secret / "h01.toml")
    (secret / "generators.py").write_text(
        (example / "reference.py").read_text().replace("raise ValueError", "raise UnicodeError")
    )
    toml = tmp_path / "staff.toml"
    toml.write_text('extends = "course"\n[held_out]\nmutants = "secret"\ndecoys = "secret"\n')
    suite = """
        def test_covers(): assert intervals.covers([(0, 2)], 0)
        def test_exact(): assert pytest.raises(ValueError, intervals.merge, [(1, 1)]).type is ValueError
    """
    report = grade(suite, assignment=load_assignment(toml), hints="witness")
    assert report.dropped.keys() == {"test_exact"}
    assert "UnicodeError" not in str(report)
    assert report.mutant("h01") == {
        "id": "h01",
        "status": "survived",
        "killed_by": None,
        "graded": True,
        "required": False,
        "held_out": True,
    }
