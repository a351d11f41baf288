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
from collections.abc import Iterator
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NEEDS = ("torch", "triton", "numpy", "pytest", "pytest_benchmark")
SHARE_OF_COPY = 0.85
STREAMING_BYTES = 2**27  # about 45 µs on an H100. Under this, a launch's few µs decide the share.
SMALL_ELEMENTS = 8 * 128 * 384
BANDWIDTH = f"{SHARE_OF_COPY:.0%} of copy bandwidth on the card, from {STREAMING_BYTES >> 20} MiB"
NEAR_EAGER = "the default and the fallback within 1.25 times eager, from 8x128x384"
PEERS = ("eager", "compiled", "segment_reduce")
REHEARSED = "cpu and tiny and mean and 1x8x384 and bfloat16 and pad50"


class Deadline:
    """A pytest plugin that ends the run between two tests, so that what was measured is kept."""

    def __init__(self, seconds: float) -> None:
        self.at = time.monotonic() + seconds
        self.passed = False

    def pytest_runtest_teardown(self, item: Any, nextitem: Any) -> None:
        if nextitem and time.monotonic() > self.at:
            self.passed, item.session.shouldstop = True, "out of time"


def _targets(result: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Whether a mean meets each target that applies to it."""
    case, figures = result["case"], result["figures"]
    seconds = {name: row["seconds"] for name, row in figures.items()}
    ours = figures["trusting"]
    if round(ours["gb_per_second"] * 1e9 * ours["seconds"]) >= STREAMING_BYTES:
        yield BANDWIDTH, seconds["limit"] / ours["device_seconds"] >= SHARE_OF_COPY
    if case["rows"] * case["length"] * case["width"] >= SMALL_ELEMENTS:
        yield NEAR_EAGER, max(seconds["fast"], seconds["fallback"]) <= 1.25 * seconds["eager"]
    for peer in PEERS:
        if peer in seconds:
            yield f"ahead of {peer}", seconds["trusting"] < seconds[peer]


def report(results: list[dict[str, Any]]) -> tuple[list[str], bool]:
    """A line for each mean and for each target, and whether all targets are met."""
    columns = ("fast", "trusting", "fallback", *PEERS)
    lines = [
        f"{'µs from the call':<52}" + "".join(f"{name[:9]:>10}" for name in columns) + "   on card  of copy"
    ]
    met: dict[str, list[bool]] = {
        name: [] for name in (BANDWIDTH, NEAR_EAGER, *(f"ahead of {p}" for p in PEERS))
    }
    for result in results:
        if result["case"]["how"] != "mean":
            continue
        figures, reached = result["figures"], dict(_targets(result))
        for target, is_met in reached.items():
            met[target].append(is_met)
        case = "{direction} {rows}x{length}x{width} {dtype} {layout} {padding:.0%}".format(**result["case"])
        times = "".join(f"{figures[n]['seconds'] * 1e6:10.1f}" if n in figures else " " * 10 for n in columns)
        on_card = figures["trusting"]["device_seconds"]
        line = f"{case:<52}{times}{on_card * 1e6:10.1f}{figures['limit']['seconds'] / on_card:9.0%}"
        lines.append(line if all(reached.values()) else f"{line} !")
    lines.append("")
    for target, cases in met.items():
        if cases:
            lines.append(
                f"{target}: {'met' if all(cases) else 'MISSED'}, {sum(cases)} of {len(cases)} cases meet it"
            )
        else:
            lines.append(f"{target}: NOT MEASURED")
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
