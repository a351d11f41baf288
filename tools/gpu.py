"""Run every GPU check, then the pooling benchmarks, and say which speed targets are met.

    python tools/gpu.py

It needs torch, Triton, NumPy, pytest and pytest-benchmark, and headcheck need not be installed. The
properties run where Hypothesis is present. Exit codes: 0 all passed and met; 1 a check failed, a target was
missed or time ran out; 2 no card, a missing package or bad usage.
"""

import argparse
import json
import os
import sys
import time
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NEEDS = ("torch", "triton", "numpy", "pytest", "pytest_benchmark")
SHARE_OF_COPY = 0.85
STREAMING_BYTES = 2**27  # about 45 µs on an H100. Under this, a launch's few µs decide the share.
PEERS = ("eager", "compiled")
REHEARSED = "cpu and tiny and mean and 1x8x384 and bfloat16 and pad50"


class Deadline:
    """A pytest plugin that ends the run between two tests, so that what was measured is kept."""

    def __init__(self, seconds: float) -> None:
        self.at = time.monotonic() + seconds
        self.passed = False

    def pytest_runtest_teardown(self, item: Any, nextitem: Any) -> None:
        if nextitem and time.monotonic() > self.at:
            self.passed, item.session.shouldstop = True, "out of time"


def report(results: list[dict[str, Any]]) -> tuple[list[str], bool]:
    """A line for each case that the kernel ran and for each target, and whether all targets are met."""
    lines = [f"{'case':<44}{'µs':>10}{'GB/s':>8}{'of copy':>9} " + "".join(f"{'× ' + p:>12}" for p in PEERS)]
    bandwidth = f"{SHARE_OF_COPY:.0%} of copy bandwidth, from {STREAMING_BYTES >> 20} MiB"
    met: dict[str, list[bool]] = {bandwidth: [], **{f"ahead of {peer} torch": [] for peer in PEERS}}
    for result in results:
        if not (ours := result["figures"].get("triton")):
            continue
        mark = " "
        if round(ours["gb_per_second"] * 1e9 * ours["seconds"]) >= STREAMING_BYTES:
            met[bandwidth].append(ours["share_of_limit"] >= SHARE_OF_COPY)
            mark = " " if met[bandwidth][-1] else "!"
        case = "{direction} {rows}x{length}x{width} {dtype} pad {padding:.0%}".format(**result["case"])
        line = f"{case:<44}{ours['seconds'] * 1e6:10.1f}{ours['gb_per_second']:8.0f}"
        line += f"{ours['share_of_limit']:9.0%}{mark}"
        for peer in PEERS:
            ratio = result["figures"][peer]["seconds"] / ours["seconds"]
            met[f"ahead of {peer} torch"].append(ratio > 1)
            line += f"{ratio:11.2f}{' ' if ratio > 1 else '!'}"
        lines.append(line.rstrip())
    lines.append("")
    for target, cases in met.items():
        verdict = "NOT MEASURED" if not cases else "met" if all(cases) else "MISSED (!)"
        lines.append(f"{target}: {verdict}, {sum(cases)} of {len(cases)} cases meet it")
    return lines, all(cases and all(cases) for cases in met.values())


def run(interpret: bool, folder: Path, deadline: Deadline) -> int:
    import pytest

    def passes(*arguments: str) -> bool:
        return pytest.main(["-q", "-p", "no:cacheprovider", *arguments], [deadline]) == 0

    chosen = "not cuda" if interpret else "not interpreter"
    checked = passes("tests/gpu", "--ignore=tests/gpu/test_command.py", "-k", chosen)
    if deadline.passed:
        print("\nTime ran out during the checks, so nothing was timed.")
        return 1
    skipped = "" if find_spec("hypothesis") else ", without the properties: Hypothesis is not installed"
    checks = f"The checks passed{skipped}." if checked else "A check FAILED: see above."

    from bench.pooling import history

    stand_in = import_module("tests.impl.without_a_card").interpreted if interpret else nullcontext
    path = history.file_for(folder, "cpu" if interpret else "cuda")
    before = path.read_bytes() if path.exists() else None
    grid = ["bench/pooling/test_grid.py", "-s", "-p", "pytest_benchmark.plugin", "--benchmark-quiet"]
    with stand_in():
        timed = passes(*grid, f"--pool-history={folder}", "-k", REHEARSED if interpret else "cuda")
    if not path.exists() or path.read_bytes() == before:
        print(f"\n{checks}\nThe benchmark FAILED before it had a result.")
        return 1
    lines, all_met = report(json.loads(path.read_bytes())["runs"][-1]["results"])
    print("", *lines, checks, sep="\n")
    if not timed:
        print(
            "Time ran out: the grid is incomplete." if deadline.passed else "A benchmark FAILED: see above."
        )
    if interpret:
        print("This was a rehearsal through the interpreter. Its times say nothing about a card.")
    return 0 if checked and timed and (all_met or interpret) else 1


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--interpret", action="store_true", help="rehearse on the CPU, through Triton's interpreter")
    add("--out", type=Path, metavar="DIR", help="for the history and plot (default: .benchmarks/pooling)")
    add("--minutes", type=float, default=9, help="start nothing new after this long (default: 9)")
    options = parser.parse_args(arguments)
    deadline = Deadline(60 * options.minutes)
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if missing := [name.replace("_", "-") for name in NEEDS if not find_spec(name)]:
        parser.exit(2, f"Not installed: pip install {' '.join(missing)}\n")
    os.environ.pop("TRITON_INTERPRET", None)  # it would be timed in the card's place
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

    import torch

    if not (options.interpret or torch.cuda.is_available()):
        advice = "To rehearse on the CPU: python tools/gpu.py --interpret"
        parser.exit(2, f"No card: torch {torch.__version__} sees no CUDA device, so nothing ran.\n{advice}\n")
    usual = ROOT / ".benchmarks" / ("rehearsal" if options.interpret else "pooling")
    folder = (options.out or usual).resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(2, f"--out {folder}: {error.strerror}\n")
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))

    import triton

    from bench.checkout import load

    load()
    card = "Triton's interpreter" if options.interpret else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)
    return run(options.interpret, folder, deadline)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
