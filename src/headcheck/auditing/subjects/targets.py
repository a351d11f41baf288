"""Turn whatever the user named or handed over into a subject."""

import contextlib
import functools
import inspect
import logging
import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from headcheck.auditing.check import LoadCall, Skip, Subject
from headcheck.auditing.options import AuditOptions, names_in
from headcheck.auditing.standalone.calling import cast, is_a
from headcheck.auditing.standalone.copying import building, modules_of
from headcheck.auditing.standalone.loading import (
    Made,
    load_from_file,
    load_run,
    made_by,
    made_in_file,
    model_and_tokenizer,
    model_of,
    takes_input,
)
from headcheck.auditing.standalone.preserving import preserved
from headcheck.auditing.standalone.redirecting import files_kept
from headcheck.auditing.subjects.arguments import takes_rewards, takes_states
from headcheck.auditing.subjects.checkpoints import (
    Loaded,
    Origin,
    from_recipe,
    load_stored,
    load_tokenizer,
    own_tokenizer,
)
from headcheck.auditing.subjects.data import Data, read_data
from headcheck.auditing.subjects.functions import Function
from headcheck.auditing.subjects.kinds import kind_of
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.refusals import (
    refuse_model_options,
    refuse_object,
    refuse_torch,
    refuse_unfit,
    refuse_wrong_parts,
    too_large,
)
from headcheck.auditing.subjects.run import Run, first_part, is_stream
from headcheck.auditing.subjects.scripts import Script, watch_script
from headcheck.auditing.subjects.signatures import PairLoss, Pooling, is_annotated, line_of
from headcheck.support.errors import HeadcheckError, UsageError, one_line
from headcheck.support.files import read_bytes, read_source
from headcheck.support.hub import Place, no_progress_bars
from headcheck.support.reporting.blocks import plural


class Resolved(NamedTuple):
    """What is to be audited: an object, or the name of a folder or a hub repository."""

    name: str
    made: Made
    file: dict[str, Any]  # for `file.py:name`, the arguments of `made_in_file`


def _made(name: str, make: Callable[[], Made]) -> Made:
    torch.manual_seed(0)
    try:
        return make()
    except HeadcheckError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{name}: cannot be loaded ({one_line(error)})") from None


def resolve(model: Any, args: Iterable[str] = ()) -> Resolved:
    """Run `file.py:name`, and call a function that takes no arguments. Anything else stands for itself."""
    if isinstance(model, str | Path):
        name = model = str(model)
        if re.fullmatch(r".+\.py:[\w.]+", name, re.S):
            path, _, attribute = name.rpartition(":")
            text = read_source(Path(path))
            as_saved = read_bytes(Path(path)).replace(b"\r\n", b"\n") == text.encode()
            file: Any = {"path": str(Path(path).resolve()), "name": attribute, "args": list(args)}
            file["source"] = None if as_saved else text
            return Resolved(name, _made(name, lambda: made_in_file(**file)), file)
        if name.endswith((".py", ".py:")):
            raise UsageError(f"{name}: say what to audit in it, as in {name.rstrip(':')}:model")
    else:
        name = str(getattr(model, "name_or_path", None) or getattr(model, "__name__", type(model).__name__))
    if inspect.isfunction(model) and not takes_input(model):
        return Resolved(name, _made(name, lambda: made_by(lambda: (model, {}))), {})
    return Resolved(name, Made(model, None, {}, {}), {})


def _of_file(target: Resolved, options: AuditOptions) -> Loaded:
    """The model of `file.py:name`, with the tokenizer and the pairwise loss that its file defines."""
    recipe = LoadCall(load_from_file, target.file | {"dtype": options.dtype, "device": options.device})
    first = functools.partial(model_of, target.made, options.dtype, options.device)
    loaded = from_recipe(target.name, recipe, Origin.FILE, first)
    beside = loaded.model.came_with()
    found = (beside.get(key) for key in ("tokenizer", "tok", "TOKENIZER"))
    found = (one for one in found if hasattr(one, "encode") and not isinstance(one, str | type))
    loaded.tokenizer = next(found, None)
    named = [key for key in beside if "loss" in key.lower() and key != target.file["name"]]
    losses = [key for key in named if callable(beside[key]) and takes_rewards(beside[key])]
    if len(losses) == 1 and not isinstance(beside[losses[0]], type):
        recipe = LoadCall(load_from_file, recipe.arguments | {"name": losses[0]})
        name = f"{target.name.rpartition(':')[0]}:{losses[0]}"
        loaded.loss = Loaded(
            model_and_tokenizer(beside[losses[0]])[0], name, recipe=recipe, origin=Origin.BESIDE
        )
    return loaded


def _in_memory(target: Resolved) -> Loaded:
    try:
        model, tokenizer = model_and_tokenizer(target.made.value)
    except TypeError:
        expected = "a module, a function, a hub name or a path"
        raise UsageError(f"the model must be {expected}, not {target.made.value!r:.80}") from None
    name = str(getattr(model, "name_or_path", None) or target.name)
    factory = target.made.factory
    return Loaded(model, name, tokenizer, build=factory and (lambda seed: model_and_tokenizer(factory())[0]))


def _load(target: Resolved, options: AuditOptions, classes: int | None = None) -> Loaded:
    """Load the target. `classes` is how many the data has, for a head that a checkpoint lacks."""
    value, tokenizer = target.made.value, options.tokenizer
    if isinstance(tokenizer, str | Path):
        tokenizer = load_tokenizer(Place(str(tokenizer)), options)
    if isinstance(value, str | Path) and (target.made.factory or not target.file):
        loaded = load_stored(str(value), options, tokenizer, classes)
    elif options.revision or options.subfolder:
        raise UsageError(f"{target.name}: --revision and --subfolder are for a hub name or a folder")
    else:
        if not options.is_function:
            refuse_object(target.name, value)
        loaded = _of_file(target, options) if target.file else _in_memory(target)
        if not options.is_function:
            refuse_object(target.name, loaded.model)
    if any(p.is_meta for p in loaded.model.parameters()):
        raise UsageError(f"{loaded.name}: some weights are on the meta device: load the whole model first")
    if any(map(torch.nn.parameter.is_lazy, loaded.model.parameters())):
        raise UsageError(f"{loaded.name}: some weights are lazy: call it once first")
    if tokenizer is not None:
        loaded.tokenizer = tokenizer
    elif loaded.tokenizer is None and not options.is_function and loaded.origin is not Origin.ADAPTER:
        loaded.tokenizer = own_tokenizer(loaded.model, options)
    return loaded


def _run(target: Resolved, options: AuditOptions) -> Run:
    """A file is run again for each rebuild, so that nothing is shared."""
    value, make, file = target.made.value, target.made.factory, target.file
    refuse_model_options(target.name, options)
    if isinstance(value, dict):
        refuse_wrong_parts(target.name, value)
    if file:
        make = functools.partial(load_run, **file)
    elif make and make.__module__ != "__main__" and "<" not in make.__qualname__:
        path = Path(make.__code__.co_filename)
        file = {"path": str(path.resolve()), "name": make.__qualname__} if path.is_file() else {}
    run = Run(target.name, value, make, options.shrink)
    run.recipe = LoadCall(load_run, file)
    return _with_limits(run)


def _script(options: AuditOptions) -> Run:
    name = str(options.model)
    refuse_model_options(name, options)
    read_source(Path(name))
    try:
        run = watch_script(name, list(options.args), options.shrink)
    except Exception as error:
        reason = error if isinstance(error, Skip) else f"run again, it raised {one_line(error)}"
        raise UsageError(f"{name}: cannot be watched: {reason}") from None
    run.recipe = LoadCall(watch_script, {"path": str(Path(name).resolve()), "args": list(options.args)})
    trace, shortened = run.watched.trace, run.watched.plan.epochs
    cuts = "".join(f", with epochs cut from {size} batches to {count}" for size, count in shortened.items())
    seen = plural(len(trace.own_updates), "update") if trace.updates else plural(len(trace.backwards), "step")
    run.notes.append(f"The script was watched for {seen}{cuts}.")
    if trace.stopped:
        run.unchecked.append(f"What it does later: {run.watched.error or f'it was stopped {trace.stopped}'}.")
    return _with_limits(run)


def _with_limits(run: Run) -> Run:
    """The run, if it can be audited, with what its audit cannot cover."""
    run.no_room = too_large(list(modules_of(run.parts).values()), copies=4, gradients=12, shrink=run.shrink)
    if run.no_room and not run.shrink:
        run.no_room += ": --shrink makes the same run on a small model of its architecture"
    if isinstance(run, Script):
        run.unchecked.append("Packing, gradient checkpointing and several processes: those need a Trainer.")
    else:
        refuse_unfit(run)
    if run.watched is None:
        outside = "Callbacks" if run.trainer else "What the script does outside the loop"
        run.unchecked.append(f"{outside}, and mixed precision: audit the whole script for those.")
    if isinstance(run.data, Mapping) and len(run.data) > 1:
        run.unchecked.append(f"The data sets after the first: {', '.join(map(str, list(run.data)[1:]))}.")
    if is_stream(first_part(run.data)):
        run.unchecked.append("Resuming and shuffling the stream: its first rows were read as a list.")
    if run.shrink:
        shrunken = "The model is a shrunken one of its architecture"
        run.notes.append(f"{shrunken}, so the sizes of errors are not yours.")
        run.unchecked.append("Whether a head that the checkpoint lacks is seeded: no weights were loaded.")
    if run.generates:
        run.notes.append("Completions and the values of reward functions were repeatable stand-ins.")
    return run


def _subject(options: AuditOptions, stack: contextlib.ExitStack, data: Data | None) -> Subject:
    if options.is_script:
        return _script(options)
    with building(options.shrink):
        target = resolve(options.model, options.args)
    if isinstance(target.made.value, dict) or is_a(target.made.value, "transformers", "Trainer"):
        return _run(target, options)
    if options.shapes is None and not options.pooling and is_annotated(target.made.value):
        options.shapes = ""
    if options.shrink:
        raise UsageError(f"{target.name}: --shrink is for a training run, and this is a model")
    loaded = _load(target, options, data.classes if data else None)
    if options.loss is not None:
        loaded.loss = _load(resolve(options.loss), AuditOptions(options.loss, pooling=True))
    stack.enter_context(no_progress_bars())  # loading may have imported transformers
    if loaded.origin is Origin.MEMORY and (options.dtype or options.device):
        dtype = options.dtype and getattr(torch, options.dtype)
        stack.enter_context(cast(loaded.model, dtype, options.device))
    stated = {name for expression in options.call for name in names_in(expression)}
    weightless = not any(p.ndim > 1 for p in loaded.model.parameters())
    is_loss = "chosen" in stated or (weightless and takes_rewards(loaded.model))
    function: Function
    if options.shapes is not None:
        function = Function(loaded, options, line_of(loaded.name, loaded.model, options.shapes))
    elif options.pooling or (takes_states(loaded.model) and not stated):
        function = Pooling(loaded, options)
    elif is_loss and not stated & {"ids", "texts"}:
        function = PairLoss(loaded, options)
    elif options.oracle or options.causal or options.batching or options.padding_side in ("both", "anywhere"):
        raise UsageError(f"{target.name}: those options are for a function: give its --shapes")
    else:
        return Model(loaded, options, data, kind_of)
    if options.oracle is not None:
        function.oracle = resolve(options.oracle).made.value
    return function


@contextlib.contextmanager
def opened(options: AuditOptions) -> Iterator[Subject]:
    """The subject, with quiet libraries, exact float32 and gradients on. Afterwards all is as it was."""
    data = None if options.data is None else read_data(options.data, options.seed)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with (
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices),
        torch.inference_mode(False),
        torch.enable_grad(),
        preserved(options.model, options.loss, options.oracle, logging.root.handlers, sys.path),
        files_kept(),
        no_progress_bars(),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        if "OMP_NUM_THREADS" not in os.environ:  # on a busy machine, threads spin while they wait for a core
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        refuse_torch(options.device)
        yield _subject(options, stack, data)
