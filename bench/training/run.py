"""The audit and pytest-torch on real faults: release pairs from PyPI, and faults that are still live.

    python bench/training/run.py [--work DIR] [SETUP ...]

A pair counts as found if its fault is reported before the fix and not after. pytest-torch has no names for
faults, so for it any check counts that fails before and passes after. Exit 1 if the audit misses one.
"""

import argparse
import collections
import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import headcheck

HERE = Path(__file__).parent
PEER = ("pytest-torch", "1.1.1")
# Imported once, before the forks. None of these imports a pinned package.
COMMON = ("torch._dynamo", "torch.distributed.tensor", "pandas", "sklearn.metrics")
COMMON += ("headcheck.auditing.report",)
FAULTS = tomllib.loads((HERE / "faults.toml").read_text())


def pins(fault, side=None):
    """The releases on one side of a fix, or those of a live fault."""
    chosen = FAULTS["stacks"][fault["stack"]] | ({fault["package"]: fault[side]} if side else {})
    return tuple(sorted(chosen.items()))


def installed(work, name, version):
    """The folder of one release, installed without its dependencies the first time that it is asked for."""
    folder = work / f"{name}-{version}"
    if not folder.is_dir():
        partial = tempfile.mkdtemp(dir=work)
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-compile", "--target", partial]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"{name}=={version}"], check=True)
        Path(partial).rename(folder)
    return folder


def audit_all(path, names, output):
    """In a forked process: put releases on the path, and run the audit and the peer on each set-up."""
    assert "transformers" not in sys.modules
    sys.path[:0] = path
    sys.modules["kernels"] = None  # transformers 4 cannot import beside a new release of it
    os.chdir(output.parent)
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    import peer
    import setups

    results = {}
    for name in names:
        make = getattr(setups, name)
        make()  # so that the time is the audit's, and not that of imports
        gc.freeze()
        started = sum(os.times()[:4])
        found = headcheck.audit(make)
        results[name] = {
            kind: {e["fault"]: e["message"] for e in found[kind]} for kind in ("findings", "warnings")
        }
        results[name] |= {"seconds": sum(os.times()[:4]) - started, "unchecked": found["unchecked"]}
        results[name]["peer"] = peer.outcomes(make)
    output.write_text(json.dumps(results))


def measure(work, releases, names):
    """The results of these set-ups, from one process on these releases."""
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    for module in COMMON:
        importlib.import_module(module)
    gc.freeze()
    path = [str(installed(work, *release)) for release in (*releases, PEER)]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        child = multiprocessing.get_context("fork").Process(
            target=audit_all, args=(path, sorted(names), output)
        )
        child.start()
        child.join(1800)
        child.kill()
        if not output.exists():
            sys.exit(f"{dict(releases)}:\n{Path(folder, 'log').read_text()[-3000:]}")
        results = json.loads(output.read_text())
    with (work / "results.jsonl").open("a") as log:
        print(json.dumps({"releases": dict(releases), "results": results}), file=log)
    return results


def report(pairs, live, results):
    """Print a table of every fault, and return whether the audit found them all."""
    print("| Fault | Releases | Reported as | Audit | pytest-torch | Found after the fix |")
    print("|---" * 6 + "|")
    found, peer_found = [], []
    for pair in pairs:
        before, after = (results[pins(pair, side)][pair["setup"]] for side in ("before", "after"))
        found.append(pair["fault"] in before["findings"] and pair["fault"] not in after["findings"])
        peer_found.append(
            any(v == "failed" and after["peer"][k] == "passed" for k, v in before["peer"].items())
        )
        releases = "{package} {before} to {after}".format(**pair)
        marks = ["found" if hit else "no" for hit in (found[-1], peer_found[-1])]
        others = ", ".join(f"`{fault}`" for fault in after["findings"])
        print("|", " | ".join([pair["what"], releases, f"`{pair['fault']}`", *marks, others]), "|")
    print(f"\nOf {len(pairs)} pairs the audit found {sum(found)}, and pytest-torch {sum(peer_found)}.")
    for fault in live:
        result = results[pins(fault)][fault["setup"]]
        found.append(fault["fault"] in result["findings"])
        failed = [name for name, outcome in result["peer"].items() if outcome == "failed"]
        mark = "found" if found[-1] else "not found"
        print(f"{fault['what']}: {mark}; pytest-torch fails {', '.join(failed) or 'nothing'}")
    seconds = sorted(result["seconds"] for each in results.values() for result in each.values())
    print(f"\nCPU seconds for one audit: median {seconds[len(seconds) // 2]:.1f}, most {seconds[-1]:.1f}")
    return all(found)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, help="keep the installed releases, and a log of results, here")
    parser.add_argument("setups", nargs="*", help="only the faults of these set-ups")
    chosen = parser.parse_args()
    pairs, live = (
        [f for f in FAULTS[kind] if f["setup"] in (chosen.setups or [f["setup"]])]
        for kind in ("pair", "live")
    )
    if not pairs and not live:
        parser.error("faults.toml has no such set-up")
    wanted = collections.defaultdict(set)
    for fault, side in [
        *((pair, side) for pair in pairs for side in ("before", "after")),
        *((f, None) for f in live),
    ]:
        wanted[pins(fault, side)].add(fault["setup"])
    with tempfile.TemporaryDirectory() as scratch:
        work = (chosen.work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        results = {releases: measure(work, releases, names) for releases, names in wanted.items()}
    return 0 if report(pairs, live, results) else 1


if __name__ == "__main__":
    sys.exit(main())
