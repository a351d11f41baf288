"""Is generating mutants linear in the size of a file? `pytest bench/test_generation.py -m full -s`

Each shape of file is listed at two sizes, each in a new process with no cache. The cost of an almost empty
file is taken off both.
"""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.full

SMALL, LARGE = 500, 2000  # lines
SHAPES = {
    "dict literal": ("TABLE = {{\n{}}}\n", "    'key{0}': {0},\n"),
    "literal on one line": ("TABLE = [{}]\n", "{0}, "),
    "call": ("TABLE = dict(\n{})\n", "    key{0}=value{0},\n"),
    "one function": ("import torch\ndef f(x):\n{}    return x\n", "    x = x + {0}\n"),
    "many functions": ("{}", "def f{0}(a): return a + {0}\n"),
}


def cost(folder, shape, lines):
    """CPU seconds and peak MiB of `--list`."""
    frame, line = SHAPES[shape]
    (folder / "pytest.ini").touch()
    (folder / "m.py").write_text(frame.format("".join(map(line.format, range(lines)))))
    command = [sys.executable, "-m", "headcheck", "mutate", "--generated", "--source", "m.py", "--list"]
    process = subprocess.Popen([*command, "--no-cache"], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


@pytest.mark.parametrize("shape", SHAPES)
def test_generation_is_linear(benchmark, tmp_path, shape):
    empty, small, large = benchmark.pedantic(
        lambda: [cost(tmp_path, shape, lines) for lines in (1, SMALL, LARGE)], rounds=1
    )
    seconds, memory = (
        (big - base) / max(little - base, 0.01) for base, little, big in zip(empty, small, large, strict=True)
    )
    benchmark.extra_info.update(time_ratio=seconds, memory_ratio=memory)
    sizes = "; ".join(f"{time:.1f} s and {peak:.0f} MiB" for time, peak in (small, large))
    print(f"\n{shape}: {sizes}. That is {seconds:.1f} times the time, and {memory:.1f} times the memory")
    assert seconds < 2 * LARGE / SMALL, "quadratic work would take 16 times as long"
