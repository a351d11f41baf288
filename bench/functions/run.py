"""The checks of a shapes line on reported faults, beside pytest-torch, on public functions, and as a gate.

    python bench/functions/run.py [--work DIR] [--seeds N] [faults] [libraries] [hunt] [mutants]

A fault counts as found if the faulty function fails on every seed. pytest-torch fails some check on most
functions, so for it any check counts that fails on the faulty one and not on its twin. Exit 1 if a twin
fails, if fewer than nine faults in ten are found with an oracle, if over one right function in twenty fails,
if a known fault no longer holds, or if under 85% of the mutants are killed.
"""

import argparse
import ast
import collections
import functools
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import headcheck

PINS = """
pytest-torch==1.1.1 kornia==0.10.0 kornia_rs==0.2.0 torchmetrics==1.9.0 lightning-utilities==0.15.3
x-transformers==2.35.32 einops==0.8.2 einx==0.4.3 frozendict==2.5.1 loguru==0.8.0 torch-einops-utils==0.2.11
assoc-scan==0.1.0 pytorch-metric-learning==2.9.0 pytorch-crf==0.7.2 entmax==1.3 monai==1.6.2
"""
# The ten functions whose mutants are tried, by their files, and what stands for the helpers that they call.
OUTSIDE = {
    "transformers/models/llama/modeling_llama": ["LlamaRMSNorm", "rotate_half", "apply_rotary_pos_emb"],
    "transformers/loss/loss_for_object_detection": ["dice_loss", "sigmoid_focal_loss"],
    "transformers/models/bloom/modeling_bloom": ["build_alibi_tensor"],
    "trl/trainer/utils": ["entropy_from_logits"],
    "sentence_transformers/util/similarity": ["pairwise_angle_sim"],
    "kornia/color/hsv": ["rgb_to_hsv"],
    "torchmetrics/functional/audio/sdr": ["scale_invariant_signal_distortion_ratio"],
    "torchcrf/__init__": ["_compute_normalizer"],
}
HELPERS = """
import math, numpy as np, torch, torch.nn.functional as F
from torch import Tensor, nn
is_triton_available = lambda: False
_convert_to_float_tensor = torch.as_tensor
_check_same_shape = lambda a, b: torch._assert(a.shape == b.shape, "The shapes differ.")
_get_alibi_slopes = lambda heads, device: 2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads)
__all__ = [name for name in dir() if not name.startswith("__")]
"""


def audited(function, line, seeds, **options):
    """On each seed, the faults that fail; and the CPU time of one audit."""
    found, started = [], time.process_time()
    for seed in range(seeds):
        try:
            report = headcheck.audit(function, shapes=line, seed=seed, **options)
            found.append(
                sorted({entry["fault"] for entry in report.findings}) or ([] if report else ["unchecked"])
            )
        except headcheck.api.UsageError as error:
            found.append([f"refused: {error}"])
    return found, (time.process_time() - started) / seeds


def faults(seeds):
    """Print a row for each fault, and the totals."""
    import peer
    from faults import REPORTED

    totals, alarms, times = [0] * 4, 0, []
    print("| Report | Fault | From the line | With an oracle | pytest-torch | With an oracle |")
    print("|---|---|---|---|---|---|")
    for one in REPORTED:
        faulty, fixed = (functools.partial(one.function, is_fixed) for is_fixed in (False, True))
        ours, theirs = [], []
        for oracle in (None, one.oracle):
            found, _ = audited(faulty, one.line, seeds, oracle=oracle, **one.options)
            ours.append(", ".join(found[0]) if all(found) else "")
            before, after = (peer.failing(f, one.line, oracle, **one.options) for f in (faulty, fixed))
            theirs.append(", ".join(sorted(before - after)))
        found, seconds = audited(fixed, one.line, seeds, oracle=one.oracle, **one.options)
        if any(found):
            print(f"ALARM on the twin of {one.report}: {found}")
        alarms, times = alarms + any(found), [*times, seconds]
        totals = [total + bool(cell) for total, cell in zip(totals, ours + theirs, strict=True)]
        print(
            "|",
            " | ".join([one.report, one.what, *(cell or "no" for cell in ours + theirs)]),
            "|",
            flush=True,
        )
    print(f"Of {len(REPORTED)}: {totals}. {alarms} twins fail. Median: {statistics.median(times):.2f} CPU s.")
    return not alarms and totals[1] >= 0.9 * len(REPORTED)


def listed(functions, seeds):
    """Print what fails in each function, and on how many seeds. Give the names of those."""
    times, failing = [], set()
    for name, (function, line, *options) in functions.items():
        found, seconds = audited(function, line, seeds, **dict(*options))
        times.append(seconds)
        if said := collections.Counter(fault for some in found for fault in some):
            failing.add(name)
        print(f"{name:66} {seconds:5.2f} s  {dict(said) or 'passed'}", flush=True)
    print(f"{len(failing)} of {len(functions)} fail. Median: {statistics.median(times):.2f} CPU s.")
    return failing


def libraries(seeds):
    """Audit the sixty. Any that fails without a known fault is taken to be right by design."""
    from libraries import FAULTY, PUBLIC

    return len(listed(PUBLIC, seeds) - FAULTY) <= len(PUBLIC) / 20


def hunt(seeds):
    """Audit more functions, and show without headcheck that the known faults still hold."""
    from hunt import HUNTED

    listed(HUNTED, seeds)
    return subprocess.run([sys.executable, Path(__file__).with_name("confirm.py")]).returncode == 0


def mutants(_seeds):
    """Gate the ten functions with one line each, and print the share of each one's mutants that is killed."""
    sources = ["from helpers import *"]
    for path, names in OUTSIDE.items():
        package, _, inner = path.partition("/")
        file = Path(importlib.util.find_spec(package).origin).parent / f"{inner}.py"
        nodes = [node for node in ast.walk(ast.parse(file.read_bytes())) if hasattr(node, "decorator_list")]
        for node in (next(node for node in nodes if node.name == name) for name in names):
            node.decorator_list = []
            sources.append(ast.unparse(node))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "outside.py").write_text("\n\n\n".join(sources) + "\n", "utf-8")
        Path(folder, "helpers.py").write_text(HELPERS)
        shutil.copy(Path(__file__).with_name("one_line_each.py"), Path(folder, "test_outside.py"))
        command = ["mutate", "--generated", "--source", "outside.py", "--no-explain", "--json", "report.json"]
        subprocess.run([sys.executable, "-m", "headcheck", *command], cwd=folder, stdout=subprocess.DEVNULL)
        entries = json.loads(Path(folder, "report.json").read_bytes())["mutants"]
    counts = collections.defaultdict(collections.Counter)
    for entry in entries:
        for name in (entry["function"], "all"):
            counts[name][entry["status"]] += 1
    for name, count in sorted(counts.items(), key=lambda item: item[0] == "all"):
        print(f"{name:45} {count['killed'] / count.total():.0%} of {count.total()}: {dict(count)}")
    return counts["all"]["killed"] >= 0.85 * counts["all"].total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["faults", "libraries", "hunt", "mutants"])
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "headcheck-functions"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.work / "torchcrf").is_dir():
        options = ["--quiet", "--no-deps", "--target", arguments.work]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *PINS.split()], check=True)
    sys.path.append(str(arguments.work))
    os.environ["PYTHONPATH"] = str(arguments.work.resolve())
    torch.set_num_threads(1)
    parts = {"faults": faults, "libraries": libraries, "hunt": hunt, "mutants": mutants}
    missed = [name for name in arguments.parts if not parts[name](arguments.seeds)]
    return f"Missed: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
