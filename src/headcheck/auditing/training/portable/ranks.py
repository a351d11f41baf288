"""The check that two processes on the CPU, joined over the loopback interface, train as one does."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from headcheck.auditing.training.portable.containing import shared_states
from headcheck.auditing.training.portable.results import (
    Difference,
    DoesNotApply,
    NotRun,
    Verdict,
    relative_gap,
)
from headcheck.auditing.training.portable.setups import Setup
from headcheck.auditing.training.portable.splitting import compare_split
from headcheck.auditing.training.portable.stepping import Steps, allowed, steps

RANK_SECONDS = 300


def run_rank(setup: Setup, rank: int, folder: str, epochs: list[list[int]], batch: int, window: int) -> None:
    """In a forked process: build the trainer as one of two, and store its steps or its error in `folder`."""
    result: Any
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch warns from C++
        torch.set_num_threads(1)
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1"
        )
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU="true")
        for state in shared_states():
            state.clear()
        limit = datetime.timedelta(seconds=RANK_SECONDS)
        join, store = torch.distributed.init_process_group, Path(folder, "store").as_uri()
        with mock.patch(
            "torch.distributed.init_process_group", lambda *a, **k: join("gloo", store, limit, 2, rank)
        ):
            mine = setup.rebuilt()  # the two meet through a file, when the arguments are built
        mine.memo.update({key: setup.memo[key] for key in ("random", "draws") if key in setup.memo})
        if mine.setting("world_size") != 2:
            raise NotRun("the function does not build its arguments anew")
        result = [tuple(steps(mine, rows, batch, window)) for rows in epochs]
        torch.distributed.barrier()
    except Exception as error:
        result = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    torch.save(result, Path(folder, f"{rank}.pt"))
    os._exit(isinstance(result, str))


def on_two_ranks(setup: Setup, epochs: list[list[int]], batch: int, window: int) -> list[list[Steps]]:
    """Each rank's steps for each list of rows."""
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        children = [
            fork.Process(target=run_rank, args=(setup, rank, folder, epochs, batch, window))
            for rank in (0, 1)
        ]
        deadline = time.monotonic() + RANK_SECONDS
        try:
            for child in children:
                child.start()
            while (running := [c for c in children if c.is_alive()]) and not any(
                c.exitcode for c in children
            ):
                if not wait([child.sentinel for child in running], deadline - time.monotonic()):
                    raise NotRun(f"two processes did not finish in {RANK_SECONDS} s")
        finally:
            for child in children:
                if child.is_alive():
                    child.kill()
                    child.join()
        results = [
            torch.load(Path(folder, f"{rank}.pt"))
            for rank, child in enumerate(children)
            if child.exitcode in (0, 1)
        ]
    died = f"they ended with {[child.exitcode for child in children]}"
    if (problem := next((r for r in results if isinstance(r, str)), None)) or len(results) < 2:
        raise NotRun(f"it does not run on two CPU processes ({problem or died})")
    return [[Steps(*one) for one in result] for result in results]


def ranks(setup: Setup) -> Verdict:
    """A step on two processes equals the step of one process on the rows of both."""
    if setup.trainer is None:
        raise DoesNotApply("it needs a Trainer")
    if sys.platform != "linux" or torch.accelerator.is_available():
        raise NotRun("it forks, which needs Linux and no accelerator: set CUDA_VISIBLE_DEVICES to nothing")
    batch, window, _ = setup.shape()
    window, one = min(window, 2), setup.again
    rows, tolerance = one.ragged(2 * batch * window), allowed(one)
    setup.memo.setdefault("noise", one.memo["noise"])
    whole = steps(one, rows, 2 * batch, window)
    (split, copied), (other, _) = on_two_ranks(one, [rows, rows[-batch:] * 2 * window], batch, window)
    if (error := relative_gap(other.mean, split.mean)) > tolerance:
        message = f"On two processes, the two step with gradients that are {error:.1%} apart."
        return [Difference("ranks-not-synchronised", message, error, tolerance, {"rows": rows})]
    split = split._replace(loss=((split.loss or 0) + (other.loss or 0)) / 2)  # each reports its own share
    found = compare_split(
        one,
        "ranks",
        "On two processes",
        rows,
        batch,
        split,
        whole,
        lambda: (copied.mean, steps(one, rows[-batch:] * window, batch, window).mean),
    )
    if found and not any(difference.fails for difference in found):
        raise NotRun("the scale is right, but the loss is no mean over rows or tokens, so no weighting is")
    return [
        difference for difference in found if difference.fails
    ] or f"two processes with batches of {batch} against one with {2 * batch}"
