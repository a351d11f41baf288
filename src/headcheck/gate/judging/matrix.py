"""`--matrix`: every test that kills each mutant, and the tests that add no kill."""

from collections.abc import Callable, Sequence

from headcheck.engine.hunt import Hunter
from headcheck.engine.parallel import thread_map
from headcheck.engine.redundancy import needed_tests
from headcheck.engine.runner import Runner
from headcheck.engine.validation import Validation
from headcheck.gate.finding.plan import Planned
from headcheck.gate.reporting.report import GateDocument


def find_killers(
    killed: Sequence[Planned],
    runner: Runner,
    validation: Validation,
    done: Callable[[Planned, set[str]], None],
) -> None:
    """Run the whole suite on each mutant, and tell `done` which tests fail."""
    hunter = Hunter(runner, validation, import_error_kills=True)
    thread_map(lambda mutant: done(mutant, hunter.killers(mutant.mutant)), killed, runner.executor.slots)


def credit_tests(report: GateDocument) -> None:
    """Give each valid test its `kills` and `adds_kill`, if every mutant has its `killers`."""
    if not report["mutants"] or not all("killers" in entry for entry in report["mutants"]):
        return
    kills: dict[str, list[str]] = {test["id"]: [] for test in report["tests"] if test["valid"]}
    for entry in report["mutants"]:
        for test in kills.keys() & entry["killers"]:
            kills[test].append(entry["id"])
    needed = needed_tests(kills)
    for valid in (test for test in report["tests"] if test["valid"]):
        valid["kills"], valid["adds_kill"] = kills[valid["id"]], valid["id"] in needed
