"""The oracle: a program that answers each line of its input with the exit code of plain pytest.

It has imported pytest and nothing of headcheck or of the project, and forks for each run.
"""

import importlib
import json
import os
import signal
import sys

import pytest
from _pytest.config import default_plugins

SECONDS = 3  # of CPU time; a run that takes longer has failed


def run(folder, variables, arguments):
    os.chdir(folder)
    os.environ.update(variables)
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    return pytest.main(arguments)


if __name__ == "__main__":
    for name in default_plugins:
        importlib.import_module(f"_pytest.{name}")
    for line in sys.stdin:
        if not (pid := os.fork()):
            try:
                os._exit(run(*json.loads(line)))
            finally:
                os._exit(70)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
