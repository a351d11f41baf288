"""Two processes on the CPU, joined over the loopback interface, train as one does."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from headcheck.auditing.check import UPGRADE, Fault, Finding, Outcome, Skip, check
from headcheck.auditing.checks.splitting import (
    ACCUMULATION_FAULTS,
    ACCUMULATION_TERM_SCALE,
    ONE_DENOMINATOR,
    compare_split,
)
from headcheck.auditing.comparison import relative_gap
from headcheck.auditing.standalone.calling import Pair
from headcheck.auditing.standalone.containing import shared_states
from headcheck.auditing.standalone.stepping import Steps, collates_at_random, judged, steps
from headcheck.auditing.subjects.run import Run
from headcheck.support.errors import one_line

RANKS_STEPS = Fault(
    "ranks-steps", "The processes do not share the rows evenly.", "Let the trainer shard the data."
)
RANKS_LOGGED_LOSS = Fault(
    "ranks-logged-loss",
    "The loss is scaled one way for the backward pass, and another for the log.",
    f"Do not compare logged losses across numbers of processes. {UPGRADE}",
)
RANKS_TERM_SCALE = Fault("ranks-term-scale", ACCUMULATION_TERM_SCALE.cause, ACCUMULATION_TERM_SCALE.fix)
RANKS_SCALE = Fault(
    "ranks-scale",
    "Gradients are averaged over processes, and the loss is also divided or multiplied by their number.",
    "Trainer multiplies it for any model whose forward takes **kwargs. If the loss is a mean over its "
    "batch, set trainer.model_accepts_loss_kwargs = False.",
)
RANKS_WEIGHTING = Fault(
    "ranks-weighting",
    "Each process takes the mean over its own tokens, and the step takes the mean of those means.",
    f"Set average_tokens_across_devices=True. If that is not enough: {ONE_DENOMINATOR}",
)
RANKS_NOT_SYNCHRONISED = Fault(
    "ranks-not-synchronised",
    "The loss calls the bare model and not its distributed wrapper, so gradients are never averaged.",
    "In compute_loss, call the `model` argument and not self.model.",
)
# In the order of ACCUMULATION_FAULTS, whose counterparts they are.
SPLIT_FAULTS = (RANKS_STEPS, RANKS_LOGGED_LOSS, RANKS_TERM_SCALE, RANKS_SCALE, RANKS_WEIGHTING)
RANK_SECONDS = 300


def run_rank(run: Run, rank: int, folder: str, epochs: list[list[int]], batch: int, window: int) -> None:
    """In a forked process: build the trainer as one of two, and store its steps or its error in `folder`."""
    result: Any
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch warns from C++
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU="true")
        os.environ["OMP_NUM_THREADS"] = "1"
        for state in shared_states():
            state.clear()
        limit = datetime.timedelta(seconds=RANK_SECONDS)
        join, store = torch.distributed.init_process_group, Path(folder, "store").as_uri()
        torch.distributed.init_process_group = lambda *a, **k: join("gloo", store, limit, 2, rank)
        mine = run.rebuilt()  # the two meet through a file, when the arguments are built
        for key in run.memo.keys() & {collates_at_random.__name__, "draws"}:
            mine.memo[key] = run.memo[key]
        if mine.setting("world_size") != 2:
            raise Skip("the function does not build its arguments anew")
        result = [tuple(steps(mine, rows, batch, window)) for rows in epochs]
        torch.distributed.barrier()
    except Exception as error:
        result = one_line(error)
    torch.save(result, Path(folder, f"{rank}.pt"))
    os._exit(1 if isinstance(result, str) else 0)


def on_two_ranks(run: Run, epochs: list[list[int]], batch: int, window: int) -> list[list[Steps]]:
    """Each rank's steps for each list of rows."""
    fork, deadline = multiprocessing.get_context("fork"), time.monotonic() + RANK_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        arguments = (folder, epochs, batch, window)
        children = [fork.Process(target=run_rank, args=(run, rank, *arguments)) for rank in (0, 1)]
        try:
            for child in children:
                child.start()
            while running := [child.sentinel for child in children if child.is_alive()]:
                if any(child.exitcode for child in children):
                    break
                if not wait(running, deadline - time.monotonic()):
                    raise Skip(f"two processes did not finish in {RANK_SECONDS} s")
        finally:
            for child in children:
                if child.is_alive():
                    child.kill()
                    child.join()
        codes = [child.exitcode for child in children]
        results = [torch.load(Path(folder, f"{rank}.pt")) for rank in (0, 1) if codes[rank] in (0, 1)]
    if codes != [0, 0]:
        problem = next((result for result in results if isinstance(result, str)), f"they ended with {codes}")
        raise Skip(f"it does not run on two CPU processes ({problem})")
    return [[Steps(*one) for one in result] for result in results]


@check("ranks", on=Run, faults=[*SPLIT_FAULTS, RANKS_NOT_SYNCHRONISED])
def ranks(run: Run) -> Outcome:
    """A step on two CPU processes equals the step of one on the rows of both."""
    run.need_trainer()
    if sys.platform != "linux" or torch.accelerator.is_available():
        raise Skip("it forks, which needs Linux and no accelerator: set CUDA_VISIBLE_DEVICES to nothing")
    batch, window, _ = run.shape()
    window, one = min(window, 2), run.again
    judged(one)  # the noise must be small
    rows = one.ragged(2 * batch * window)
    whole = steps(one, rows, 2 * batch, window)
    (split, copied), (other, _) = on_two_ranks(one, [rows, rows[-batch:] * 2 * window], batch, window)
    if (found := judged(one, relative_gap(other.mean, split.mean))).wrong:
        message = f"On two processes, the two step with gradients that are {found.error:.1%} apart."
        return Finding(RANKS_NOT_SYNCHRONISED, message, found, {"rows": rows})
    split = split._replace(loss=((split.loss or 0) + (other.loss or 0)) / 2)  # each reports its own share

    def copies() -> Pair:
        return copied.mean, steps(one, rows[-batch:] * window, batch, window).mean

    findings = list(compare_split(one, "On two processes", rows, batch, split, whole, copies))
    if findings and not any(finding.fails for finding in findings):
        raise Skip("the scale is right, but the loss is no mean over rows or tokens, so no weighting is")
    renamed = dict(zip(ACCUMULATION_FAULTS, SPLIT_FAULTS, strict=False))
    findings = [replace(finding, fault=renamed[finding.fault]) for finding in findings if finding.fails]
    return findings or f"two processes with batches of {batch} against one with {2 * batch}"
