"""The judge is a function of records, so it is tested against an executor that starts no process.

The executor really runs each variant, with its probes. A test is a function of the module, `m`, and of
`run`, through which it can take time, die, or see what a real test could: its salt and what ran before it.
"""

import dataclasses
import marshal
import random
import types
from collections import Counter
from pathlib import Path

import pytest

from headcheck.course.assignment import Assignment
from headcheck.course.patches import Curated
from headcheck.course.points import Points
from headcheck.engine.cache import Cache
from headcheck.engine.hunt import Hunter
from headcheck.engine.model import (
    FLAGS,
    CodeUnderTest,
    Edit,
    Environment,
    Flags,
    Guard,
    Limits,
    Outcome,
    Record,
    Settings,
    Suite,
    is_within,
)
from headcheck.engine.runner import Runner
from headcheck.engine.validation import validate
from headcheck.support.progress import Progress

SOURCE = """\
LIMIT = 3
WORDING = "reference"

def add(a, b):
    total = a + b
    if total > 100:
        return 100
    return total

def negate(a):
    return -a

def within(a):
    return a < LIMIT

def unused():
    return 7

def base():
    return 55

OFFSET = base()
"""
FAULTS = {
    "add": ("a + b", "a - b"),
    "add2": ("a + b", "a * b"),
    "add3": ("return total", "return -total"),
    "cap": ("return 100", "return 101"),
    "negate": ("-a", "+a"),
    "limit": ("LIMIT = 3", "LIMIT = 4"),
    "unused": ("return 7", "return 8"),
    "local": ("return 7", "other = 8; return other"),
    "base": ("55", "56"),
    "base2": ("55", "57"),
    "wording": ('"reference"', '"other"'),
    "raises": ("LIMIT = 3", "LIMIT = 3 / 0"),
    "syntax": ("a + b", "a +"),
}


class Ended(BaseException):
    """Carries the fields of an outcome other than a pass or an ordinary failure."""


class Run:
    def __init__(self, world, job, record):
        self.job, self.record, self.salt, self.before = job, record, job.plan.salt, []
        self.calls = world.calls

    def begin(self, test):
        self.test, self.seconds, self.traits = test, 0.0, set()
        self.calls[test] += 1
        self.count = self.calls[test]  # over all runs: how a test is made flaky

    def takes(self, seconds):
        allowed = self.job.limits.per_test.get(self.test, self.job.limits.test_seconds)
        self.seconds = min(seconds, allowed)
        if seconds > allowed:
            self.end("timeout", f"did not finish in {allowed:g} s")

    def end(self, status, reason="", **fields):
        raise Ended({"status": status, "reason": reason} | fields)


class World:
    """Ids without `::` stand for loading a file or the suite, and are heard of only when that fails."""

    slots = 1

    def __init__(self, tests, wary=False, independent=False, text=b"assert x", **limits):
        self.tests = {
            name if name[0] == "(" or "." in name else f"t.py::{name}": f for name, f in tests.items()
        }
        files = tuple(dict.fromkeys(name.partition("::")[0] for name in self.tests if name[0] != "("))
        self.suite = Suite(dict.fromkeys(files, text), files, independent=independent)
        settings = Settings(guard=Guard(".", (), ()) if wary else None)
        subject = CodeUnderTest({"m": SOURCE}, entry="m")
        self.runner = Runner(self, Environment(), self.suite, subject, settings, Limits(**limits))
        self.jobs, self.log, self.calls = [], [], Counter()

    def run(self, job):
        module, record, flags = types.ModuleType("m"), Record(), Flags()
        self.jobs.append(job)
        setattr(module, FLAGS, flags)
        try:
            solution = job.suite.files.get(job.subject.paths.get("m"))
            exec(marshal.loads(job.compiled["m"]) if "m" in job.compiled else solution, vars(module))
            self._test(module, job, record, flags)
        except ZeroDivisionError:
            record.unimportable = "division by zero"
            record.outcomes = [Outcome("(suite)", "crashed", record.unimportable)]
        chosen = job.plan.select
        where = "ref" if job.compiled == self.runner.code_of({}) or job.plan.probes else "variant"
        self.log.append((where, " ".join(t.rpartition("::")[2] for t in chosen) if chosen else "*"))
        return record

    def _test(self, module, job, record, flags):
        plan, run, broken = job.plan, Run(self, job, record), set()
        record.import_reach = frozenset(flags())
        files = set(job.suite.files if job.suite.targets == (".",) else job.suite.targets)
        present = [t for t in self.tests if t[0] == "(" or is_within(t, files)]
        present = [t for t in present if t == "(suite)" or not is_within(t, plan.exclude)]
        record.collected = [t for t in plan.select or present if "::" in t and t in present]
        for test in [t for t in present if "::" not in t] + record.collected:
            if is_within(test, broken):
                continue
            run.begin(test)
            try:
                self.tests[test](module, run)
                fields = {"status": "passed"}
            except Ended as ended:
                (fields,) = ended.args
            except Exception as error:
                checked, reason = isinstance(error, AssertionError), str(error).partition("\n")[0]
                fields = {"status": "failed", "error": type(error).__name__, "assertion": checked}
                fields["reason"] = reason + " (explained)" * plan.explain
            traits = frozenset(run.traits if plan.trace else ())
            outcome = Outcome(test, seconds=run.seconds, reach=frozenset(flags()), traits=traits, **fields)
            if "::" in test or outcome.status != "passed":
                record.outcomes.append(outcome)
            run.before.append(test.rpartition("::")[2])
            if outcome.status in ("timeout", "crashed"):
                return
            if outcome.bad:
                broken.add(test)
                if plan.stop or test == "(suite)":
                    break
        record.finished = True

    @staticmethod
    def mutant(name, **fields):
        old, new = FAULTS[name]
        start = SOURCE.index(old)
        return Curated(name, "m", (Edit(start, start + len(old), new),), name, **fields)

    def variant(self, name):
        return self.runner.variant(self.mutant(name))

    def hunter(self, **options):
        """The log starts after the survey."""
        hunter = Hunter(self.runner, validate(self.runner, repeats=0), **options)
        self.log.clear()
        self.jobs.clear()
        self.calls.clear()
        return hunter

    def hunt(self, name, **options):
        return self.hunter(**options).hunt(self.mutant(name))

    def assignment(self, mutants=("add",), decoys=(), **fields):
        """Its properties are this world's tests."""
        nowhere = Path("/nowhere")
        found = Assignment(
            **dict.fromkeys(("path", "reference_path", "properties"), nowhere),
            **dict.fromkeys(("contract", "example", "blocks", "allowed")),
            **dict.fromkeys(("importable", "preload", "answers"), ()),
            **dict.fromkeys(("hint_level", "most_hints"), "symptom"),
            name="m",
            module="m",
            files={"m.py": SOURCE},
            independent=False,
            mutants=tuple(self.mutant(m) if isinstance(m, str) else m for m in mutants),
            decoys={name: {"m.py": self.variant(name)["m"]} for name in decoys},
            held_out_decoys=frozenset(),
            threshold=0.5,
            diff=True,
            points=Points(),
            limits=self.runner.limits,
        )
        found = dataclasses.replace(found, **fields)
        vars(found)["suite"] = self.suite
        if secret := tuple(file for file in self.suite.targets if file.startswith("held-out/")):
            public = tuple(file for file in self.suite.targets if file not in secret)
            vars(found)["suite"] = dataclasses.replace(self.suite, targets=public)
            vars(found)["held_out_suite"] = dataclasses.replace(self.suite, targets=secret)
        return found


class Heard(Progress):
    def __init__(self):
        self.stages = []

    def stage(self, title, total=0):
        self.stages.append([title, total, 0])

    def step(self):
        self.stages[-1][2] += 1


@pytest.fixture
def world(monkeypatch):
    """The order that a hunter draws is seeded here, so that these tests are no lottery."""
    chance = random.Random(0)
    monkeypatch.setattr(random, "SystemRandom", lambda: chance)
    return World


@pytest.fixture
def project(world):
    class Project(world):
        """Its module is a file, so runs may be forked. A test sees that as `run.record.forked`."""

        def __init__(self, tests, declines=lambda job: False):
            super().__init__(tests)
            subject = CodeUnderTest(self.runner.subject.modules, {"m": "m.py"})
            self.runner = dataclasses.replace(
                self.runner, subject=subject, environment=Environment(native=True)
            )
            self._declines = declines

        def run(self, job):
            if job.plan.fork and self._declines(job):
                return Record(declined=True)
            source = job.overlay.get("m.py", job.subject.modules["m"])
            code = job.compiled if job.plan.probes else {"m": marshal.dumps(compile(source, "m", "exec"))}
            record = super().run(dataclasses.replace(job, compiled=code))
            self.log[-1] = ("variant" if job.overlay else "ref", self.log[-1][1])
            return record

        def _test(self, module, job, record, flags):
            record.forked = job.plan.fork is not None
            spared = job.plan.exclude | set(job.plan.fork.prefix if job.plan.fork else ())
            job = dataclasses.replace(job, plan=dataclasses.replace(job.plan, exclude=spared))
            super()._test(module, job, record, flags)

        def forked(self):
            return {job.plan.fork is not None for job in self.jobs}

    return Project


@pytest.fixture
def cache(tmp_path):
    cache = Cache()
    cache.folder = tmp_path / "cache"
    return cache


@pytest.fixture
def heard():
    return Heard()
