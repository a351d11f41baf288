"""A stand-in for the engine's warm parent: for each line of JSON, fork, enter, run the code and answer."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from headcheck import sandbox


def child(job, policy, answer):
    signal.alarm(60)
    try:
        os.chdir(job["private"])
        started = time.perf_counter()
        sandbox.enter(policy, Path(job["private"]))
        names = {**job["names"], "os": os, "sys": sys, "Path": Path, "cost": time.perf_counter() - started}
        exec(job["code"], names)
        outcome = {"value": names.get("value")}
    except BaseException as error:
        outcome = {"error": type(error).__name__, "message": str(error)}
    os.write(answer, json.dumps(outcome).encode())


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    for line in sys.stdin:
        job = json.loads(line)
        exec(job["warm"], {})
        shapes = {"protections": frozenset, "hidden": tuple, "readable": tuple}
        policy = sandbox.Policy(**{key: shapes.get(key, int)(value) for key, value in job["policy"].items()})
        sandbox.prepare(policy)
        exec(job["before_fork"], {"os": os, "sandbox": sandbox})
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                child(job, policy, writer)
            finally:
                os._exit(0)
        os.close(writer)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with os.fdopen(reader) as pipe:  # ends only when every process of the run has gone
            outcome = json.loads(pipe.read() or "{}")
        print(json.dumps({"status": status, **outcome}), file=answers, flush=True)


if __name__ == "__main__":
    main()
