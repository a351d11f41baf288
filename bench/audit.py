"""Time and memory of `headcheck audit`: `python bench/audit.py [MODEL ...]`.

The time is the whole command's, from a warm download cache. The runtime is a process that has imported what
the audit imports and holds no model. Exits 1 if a target is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = (MINILM, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
SECONDS, TIMES_SIZE = 30, 3
RUNTIME = """
import headcheck.auditing.report, torch, transformers
transformers.AutoModel, transformers.AutoTokenizer, transformers.BertModel, torch.optim.SGD([torch.ones(1)])
"""


def measure(*arguments: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak resident MiB of a Python process."""
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"failed: python {' '.join(arguments)}")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, peak


def main() -> int:
    missed = False
    print("| Model | Weights | Wall | CPU | Peak | Runtime | Excess / weights |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for model in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "report.json")
            wall, cpu, peak = measure("-m", "headcheck", "audit", model, "--json", str(file))
            report = json.loads(file.read_text())
        extra = "import sentence_transformers" if report["model"]["class"] == "SentenceTransformer" else ""
        runtime, size = measure("-c", RUNTIME + extra)[2], report["parameters"]["bytes"] / 2**20
        times = (peak - runtime) / size
        sizes = f"{peak:.0f} MiB | {runtime:.0f} MiB | {times:.1f}"
        print(
            f"| {model.rpartition('/')[2]} | {size:.0f} MiB | {wall:.0f} s | {cpu:.0f} s | {sizes} |",
            flush=True,
        )
        missed |= times >= TIMES_SIZE or (model == MINILM and wall >= SECONDS)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
