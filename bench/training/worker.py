"""python worker.py OUTPUT SETUP...: audit set-ups, and run the peer on them, with the libraries on the path."""

import gc
import json
import os
import sys
from pathlib import Path

sys.modules["kernels"] = None  # transformers 4 cannot import beside a new release of it

import peer  # noqa: E402
import setups  # noqa: E402

import headcheck  # noqa: E402


def main(output, *names):
    results = {}
    for name in names:
        getattr(setups, name)()  # so that the time is the audit's, and not that of imports
        gc.freeze()
        started = sum(os.times()[:4])
        report = headcheck.audit(getattr(setups, name))
        results[name] = {
            "seconds": sum(os.times()[:4]) - started,
            "findings": {entry["fault"]: entry["message"] for entry in report["findings"]},
            "warnings": {entry["fault"]: entry["message"] for entry in report["warnings"]},
            "unchecked": report["unchecked"],
            "peer": peer.outcomes(getattr(setups, name)),
        }
    Path(output).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
