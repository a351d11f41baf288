"""A script as it is written: run as `__main__`, watched, and stopped after a few updates."""

import contextlib
import functools
import logging
import os
import runpy
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from headcheck.auditing.check import Skip, once
from headcheck.auditing.standalone.calling import is_a
from headcheck.auditing.standalone.containing import Stop, Trains, intercepting, nothing_sent, seed_generators
from headcheck.auditing.standalone.copying import building, move_weights, small_checkpoints
from headcheck.auditing.standalone.loading import load_run
from headcheck.auditing.standalone.preserving import checksum, is_users_frame, preserved
from headcheck.auditing.standalone.redirecting import files_kept, remove_additions
from headcheck.auditing.standalone.stepping import copy_of_run
from headcheck.auditing.standalone.watching import watching
from headcheck.auditing.standalone.watching.hooks import WatchPlan
from headcheck.auditing.standalone.watching.trace import Trace
from headcheck.auditing.subjects.run import Run, first_part, sample
from headcheck.support.errors import one_line
from headcheck.support.imports import after_import

MAX_UPDATES = 50
EPOCH_UPDATES, LARGE_EPOCH_UPDATES, LARGE_MODEL = 8, 3, 2_000_000  # the last is in weights


@dataclass
class Watched:
    """One run of a script."""

    trace: Trace
    plan: WatchPlan
    again: Callable[..., Any]  # runs it under another plan, and perhaps another seed
    source: str
    builds_trainer: bool = False
    error: str = ""  # how it ended, if badly
    folder: Path | None = None  # a copy of the last that it saved its final weights in


class Script(Run):
    """A script with a loop of its own, or Lightning's."""

    def __init__(self, name: str, watched: Watched) -> None:
        known = watched.trace.variables.values()
        tokenizer = next((one for one in known if is_a(one, "transformers", "PreTrainedTokenizerBase")), None)
        parts: dict[str, Any] = {"model": watched.trace.modules[0], "rows": [], "tokenizer": tokenizer}
        super().__init__(name, parts, None, False)
        self.watched = watched


@contextlib.contextmanager
def as_program(path: str, args: Sequence[str]) -> Iterator[None]:
    """The process as `python PATH ARGS` would have it. Afterwards the script can be run again."""
    imported = set(sys.modules)
    with contextlib.ExitStack() as stack:
        stack.enter_context(nothing_sent())
        stack.enter_context(contextlib.chdir(Path.cwd()))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(preserved(logging.root.handlers, sys.path))
        stack.enter_context(mock.patch.object(sys, "argv", [path, *args]))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        if not torch.cuda.is_available():  # or else it would be switched off, and its faults with it
            stack.enter_context(intercepting(torch.amp.GradScaler, lambda named: named.update(device="cpu")))
        sys.path.insert(0, folder := str(Path(path).absolute().parent))
        try:
            yield
        finally:
            for name in set(sys.modules) - imported:
                file = str(vars(sys.modules[name]).get("__file__"))
                if file.startswith((folder, str(Path.cwd()))) and "-packages" not in file:
                    del sys.modules[name]


def how_it_failed(error: BaseException, printed: str) -> str:
    """An exit status with the last line of output, or an error with the last line of the user's code."""
    if isinstance(error, SystemExit):
        last = error.code if isinstance(error.code, str) else printed.strip().rpartition("\n")[2]
        return f"it exited with an error ({last[-400:] or error.code})" if error.code else ""
    if os.environ.get("HEADCHECK_DEBUG"):
        return "".join(traceback.format_exception(error))
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users_frame(frame):
            return f"{Path(frame.f_code.co_filename).name}, line {line}, raised {one_line(error)}"
    return f"it raised {one_line(error)}"


def kept_folder(trace: Trace) -> Path | None:
    """A copy of the last folder in which `save_pretrained` put the weights as they now are."""
    now = {key: checksum(p) for key, p in trace.weights.items()}
    for save in reversed(trace.saves):
        if save.folder and save.weights == now and save.folder.is_dir():
            kept = Path(tempfile.mkdtemp())
            for file in filter(Path.is_file, save.folder.iterdir()):
                shutil.copyfile(file, kept / file.name)
            return kept
    return None


def run_script(path: str, args: Sequence[str], shrink: bool, plan: WatchPlan, seed: int = 0) -> Watched:
    """Run a script once, from seeded generators."""
    again = functools.partial(run_script, path, args, shrink)
    watched = Watched(Trace(), plan, again, Path(path).read_text("utf-8", "replace"))
    with files_kept(), as_program(path, args), contextlib.ExitStack() as stack:

        def note_trainer(module: Any) -> None:
            noting = intercepting(module.Trainer, lambda _: setattr(watched, "builds_trainer", True))
            stack.enter_context(noting)

        stack.callback(after_import("transformers.trainer", note_trainer))
        if shrink:
            stack.enter_context(small_checkpoints())
        seed_generators(seed := seed + 20_240_229)  # no seed that a script would choose
        try:
            with watching(watched.trace, plan):
                runpy.run_path(str(Path(path).absolute()), run_name="__main__")
        except Stop as stop:
            watched.trace.stopped = str(stop)
        except (Exception, SystemExit) as error:
            watched.error = watched.trace.stopped = how_it_failed(error, watched.trace.printed)
        watched.trace.seeded = torch.initial_seed() != seed
        watched.folder = kept_folder(watched.trace)
    return watched


def short_epochs(trace: Trace) -> dict[int, int]:
    """For each training loader that is long: a few whole windows, and as many batches left over as it has."""
    large = sum(trace.weights[key].numel() for key in trace.reached) > LARGE_MODEL
    whole = trace.window * (LARGE_EPOCH_UPDATES if large else EPOCH_UPDATES)
    sizes = {sweep.size or 0 for sweep in trace.sweeps if sweep.trains}
    return {size: whole + size % trace.window for size in sizes if size >= whole + trace.window}


def trainer_of_script(path: str, args: Sequence[str]) -> Any:
    """The Trainer that a script is about to train, or else the last that it builds. `building` stops it."""
    from transformers import Trainer

    built, construct = [], Trainer.__init__

    @functools.wraps(construct)
    def noting(trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        built.append(trainer)

    remove_additions()
    with as_program(path, args), mock.patch.object(Trainer, "__init__", noting):
        try:
            with contextlib.suppress(SystemExit):
                runpy.run_path(str(Path(path).absolute()), run_name="__main__")
        except Trains as trains:
            return trains.trainer
    return built[-1]


def watch_script(path: str, args: Sequence[str], shrink: bool) -> Run:
    """The run in a script. Once two updates have shown that its epochs are long, it starts over."""
    plan = WatchPlan(MAX_UPDATES, enough=lambda trace: len(trace.updates) == 2 and bool(short_epochs(trace)))
    watched = run_script(path, args, shrink, plan)
    if plan.enough(watched.trace) and not watched.error:
        shorter = run_script(path, args, shrink, WatchPlan(MAX_UPDATES, short_epochs(watched.trace)))
        watched = shorter if len(shorter.trace.updates) >= 2 else watched
    trace = watched.trace
    if watched.error and not trace.updates:
        raise Skip(watched.error)
    if watched.builds_trainer:
        make = functools.partial(trainer_of_script, path, args)
        with building(shrink):
            run = Run(path, make(), make, shrink)
        run.watched = watched
        return run
    if not trace.modules or not (trace.updates or trace.reached):
        ending = f"it was stopped {trace.stopped}" if trace.stopped else "it ended"
        raise Skip(
            f"{ending}, and had trained no torch module in its own process. "
            f"To audit an object in it, name that, as in {path}:model"
        )
    return Script(path, watched)


def model_in_run(shrink: bool, **file: Any) -> Any:
    """The model that a script trains, or the run that a file names."""
    with files_kept():
        if "name" not in file:
            return watch_script(shrink=shrink, **file).model
        with building(shrink):
            return Run("run", load_run(**file), None, shrink).model


def watch_copy(run: Run, plan: WatchPlan, evaluates: bool = False) -> Trace:
    """Watch a copy of a loop or a Trainer for a few updates, with its own optimizer, dropout and clipping."""
    batch, window, _ = run.shape()
    count = 3 * window if run.trainer else max(3 * window, 16 // window * window)
    count = max(2 * window, min(count, (run.epoch_length or count) // window * window))
    evaluating: dict[str, Any] = {"eval_strategy": "steps", "eval_steps": 2} if evaluates else {}
    with copy_of_run(run, run.ragged(batch * count), batch, window, **evaluating) as (parts, train):
        if evaluates:
            parts["eval_dataset"] = sample(first_part(parts["eval_dataset"]), 2)
        if run.trainer is None and parts.get("optimizer") is None and not hasattr(run.model, "training_step"):
            parts["optimizer"] = torch.optim.SGD(parts["model"].parameters(), 1e-3)
        move_weights(parts["model"])
        seed_generators(0)
        with watching(trace := Trace(variables={"model": parts["model"]}), plan), contextlib.suppress(Stop):
            print("returned:", train())
    return trace


@once
def trace_of_run(run: Run) -> Trace:
    """What is seen of the script, or else of a copy of the run."""
    if run.watched and (run.trainer is None or run.watched.trace.backwards):
        trace: Trace = run.watched.trace
        return trace
    if run.trainer is not None and run.trainer.eval_dataset is not None and not run.generates:
        with contextlib.suppress(Exception):  # the metrics check says why it cannot evaluate
            return watch_copy(run, WatchPlan(), evaluates=True)
    return watch_copy(run, WatchPlan())


def watch_again(run: Run, seed: int = 0, **changes: Any) -> Trace:
    """Watch a script or a loop once more, with these changes to the plan."""
    if run.watched is None:
        return watch_copy(run, WatchPlan(**changes))
    watched: Watched = run.watched.again(replace(run.watched.plan, **changes), seed)
    if watched.error and watched.error != run.watched.error:
        raise Skip(f"when the script was run again, {watched.error}")
    return watched.trace
