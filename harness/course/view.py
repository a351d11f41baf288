"""A report as a person reads it: coloured on a terminal, plain anywhere else."""

import io
import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from headcheck.support.reporting.markup import printable

Report = dict[str, Any]
MAX_FAILURES_SHOWN, MAX_VALUE = 8, 400
_COLOURS = {
    "killed": "green",
    "timeout": "green",
    "survived": "red",
    "uncovered": "yellow",
    "error": "magenta",
}


class Code(Text):
    """Never wrapped, so that it can be pasted."""


def _text(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def _indented(text: str, style: str = "", by: int = 4) -> Padding:
    return Padding(_text(text, style), (0, 0, 0, by), expand=False)


def _table(*headings: str) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _verdict(passed: bool, text: str) -> Text:
    return Text.assemble(("PASS", "bold green") if passed else ("FAIL", "bold red"), "  ", _text(text))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _evidence(found: Report) -> Iterator[RenderableType]:
    if found["counterexample"]:
        yield Code(
            printable("\n".join(f"    {line}".rstrip() for line in found["counterexample"].splitlines())),
            "cyan",
        )
    for key in ("expected", "actual"):
        if value := found[key]:
            yield _indented(f"{key + ':':<9} {value[:MAX_VALUE]}{'…' * (len(value) > MAX_VALUE)}", by=2)


def _verify(report: Report) -> Iterator[RenderableType]:
    results = report["properties"]
    yield _text(f"Properties of {report['implementation']}", "bold")
    if report["problem"]:
        yield _verdict(False, f"no property could be checked: {report['problem']}")
        return
    table = _table("group", "hold", "")
    for group in dict.fromkeys(result["group"] for result in results):
        members = [result for result in results if result["group"] == group]
        unwritten, held = (
            sum(m["unwritten"] for m in members),
            sum(m["status"] == "passed" for m in members),
        )
        broken = len(members) - held - unwritten
        notes = [_text(f"{broken} broken", "red")] * bool(broken)
        notes += [_text(f"{unwritten} not written yet", "yellow")] * bool(unwritten)
        table.add_row(_text(group), f"{held}/{len(members)}", Text(", ").join(notes) or _text("ok", "green"))
    yield table
    for result in results:
        if result["status"] == "passed" and result["reason"]:
            yield _text(f"{result['name']} {result['reason']}", "dim")

    failed = [result for result in results if result["status"] == "failed" and not result["unwritten"]]
    # The shortest reproduction of each group first: one fault tends to break many sentences.
    failed.sort(key=lambda result: len(result["counterexample"] or "") or math.inf)
    firsts = list({result["group"]: result for result in reversed(failed)}.values())[::-1]
    failed = firsts + [result for result in failed if result not in firsts]
    for result in failed[:MAX_FAILURES_SHOWN]:
        yield from ("", _text(f"Broken: {result['name']}", "bold red"))
        if result["sentence"]:
            yield _indented(result["sentence"], by=2)
        yield from _evidence(result)
        if not result["actual"]:
            yield _indented(result["reason"], by=2)
    if rest := failed[MAX_FAILURES_SHOWN:]:
        yield from ("", _text("Also broken (--json has their counterexamples):", "bold red"))
        yield from (
            _indented(f"{result['name']}: {result['sentence'] or result['reason']}", by=2) for result in rest
        )
    held, unwritten = sum(r["status"] == "passed" for r in results), sum(r["unwritten"] for r in results)
    waiting = f"; {unwritten} wait for code that is not written yet" if unwritten else ""
    yield _verdict(report["passed"], f"{held} of {len(results)} properties hold{waiting}")


def _mutant_table(report: Report) -> Table:
    files = {test["id"].partition("::")[0] for test in report["tests"]}
    names = Counter(test["id"].partition("::")[2] for test in report["tests"])
    starred = not all(mutant["required"] for mutant in report["mutants"])
    table = _table("mutant", "result", "fault", "killed by")
    for mutant in report["mutants"]:
        killer = mutant["killed_by"] or ""
        name = killer.partition("::")[2]
        killer = name if name and (len(files) == 1 or names[name] == 1) else killer
        if len(mutant.get("killers", ())) > 1:
            killer += f" and {len(mutant['killers']) - 1} more"
        where = f"in {mutant['function']}" if mutant.get("function") else "held out" * mutant["held_out"]
        mark = "*" if mutant["required"] and starred else "" if mutant["graded"] else " (ungraded)"
        status = _text(mutant["status"], _COLOURS[mutant["status"]])
        table.add_row(
            _text(mutant["id"] + mark), status, _text(mutant.get("title", where)), _text(killer, "dim")
        )
    return table


def _survivors(mutants: list[Report]) -> Iterator[RenderableType]:
    for mutant in mutants:
        if mutant.get("symptom") or mutant.get("hints") or mutant.get("witness") or mutant.get("error"):
            where = f" in {mutant['function']}" if mutant.get("function") else ""
            unreached = " No valid test runs the faulty code." if mutant["status"] == "uncovered" else ""
            said = mutant.get("error") or mutant.get("symptom", "") + unreached
            yield Text.assemble(_text(f"{mutant['id']}{where}: ", "bold"), _text(said))
            yield from (_indented(f"- {hint}", by=2) for hint in mutant.get("hints", ()))
            if witness := mutant.get("witness"):
                yield _indented("Witness: the reference passes this, and the mutant does not.", by=2)
                yield from (*_evidence(witness), "")


def _mutate(report: Report) -> Iterator[RenderableType]:
    tests, problem = report["tests"], report["problem"]
    graded = [mutant for mutant in report["mutants"] if mutant["graded"]]
    alive = [mutant for mutant in report["mutants"] if mutant["status"] not in ("killed", "timeout")]
    valid = sum(test["valid"] for test in tests)
    yield _text(f"Mutants against {report['suite']} ({_count(valid, 'valid test')})", "bold")
    if not problem:
        yield _mutant_table(report)
        if any(m["required"] for m in graded) and not all(m["required"] for m in report["mutants"]):
            yield _text("* must be killed", "dim")
        if hints := list(_survivors(alive)):
            yield from ("", *hints)
    if dropped := [t for t in tests if not t["valid"] and t["reason"] != problem and t["id"] != "(suite)"]:
        yield from ("", _text("Dropped, and so not counted:", "bold yellow"))
        for reason, group in itertools.groupby(dropped, key=lambda test: test["reason"]):
            yield from (_indented(test["id"], by=2) for test in group)
            yield _indented(reason, "dim")
    if idle := [test for test in tests if test.get("adds_kill") is False]:
        yield from ("", _text("Tests that add no kill to the others:", "bold"))
        yield from (_indented(f"{t['id']} (kills {', '.join(t['kills']) or 'nothing'})", by=2) for t in idle)

    killed = sum(mutant not in alive for mutant in graded)
    summary = f"score {report['score']:.2f}: {killed} of {len(graded)} mutants killed"
    if problem:
        summary = f"score 0: {problem}"
    elif report["score"] < report["threshold"]:
        summary += f"; {report['threshold']:.2f} is needed"
    if (missed := [m["id"] for m in alive if m["required"]]) and not problem:
        summary += f"; required but alive: {', '.join(missed)}"
    yield _verdict(report["passed"], summary)


def _check(report: Report) -> Iterator[RenderableType]:
    if report["verify"]:
        yield from (*_verify(report["verify"]), "")
    yield from _mutate(report["mutate"])
    if (results := report["own_code"]) is not None:
        failed = [result for result in results if result["status"] == "failed"]
        yield from (
            "",
            _text(
                f"Your tests on your own code: {len(results) - len(failed)} of {len(results)} pass", "bold"
            ),
        )
        for result in failed:
            yield _indented(
                f"{result['id']}: {'not written yet' if result['unwritten'] else result['reason']}", by=2
            )
    if report["verify"] is None:
        yield _text("There is no implementation in the folder, so only the tests were checked.", "dim")
    else:
        parts = {"the implementation": report["verify"]["passed"], "the tests": report["mutate"]["passed"]}
        said = "; ".join(f"{part}: {'passed' if passed else 'fell short'}" for part, passed in parts.items())
        yield from ("", _verdict(report["passed"], said))


def _draw(console: Console, parts: Iterable[RenderableType]) -> None:
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Code))


def _parts(report: Report) -> Iterator[RenderableType]:
    return {"headcheck.verify": _verify, "headcheck.mutate": _mutate, "headcheck.check": _check}[
        report["format"]
    ](report)


def as_text(report: Report, width: int = 120) -> str:
    file = io.StringIO()
    _draw(
        Console(file=file, width=width, color_system=None, force_terminal=False, emoji=False), _parts(report)
    )
    return "".join(f"{line.rstrip()}\n" for line in file.getvalue().split("\n")[:-1])


def show(report: Report) -> None:
    if sys.stdout.isatty():
        _draw(Console(highlight=False, emoji=False), _parts(report))
    else:
        sys.stdout.write(as_text(report, width=160))
