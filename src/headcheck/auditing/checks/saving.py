"""What is saved: weights that a checkpoint lacks, and a round trip through disk."""

import copy
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from headcheck.auditing.check import UPGRADE, Fault, Finding, LoadCall, ModelError, Outcome, Skip, check
from headcheck.auditing.checks.adapters import adapter_probe, changes_its_base, tokens_for
from headcheck.auditing.checks.updates import finding
from headcheck.auditing.comparison import SMALLEST_SHARE, Comparison, magnitude, relative_gap, shown_input
from headcheck.auditing.standalone.calling import (
    Batch,
    Call,
    Pair,
    all_outputs,
    cast,
    head_model,
    is_a,
    part_of,
)
from headcheck.auditing.standalone.containing import intercepting
from headcheck.auditing.standalone.copying import copy_module, move_weights
from headcheck.auditing.standalone.loading import dtype_keyword, load_transformer
from headcheck.auditing.standalone.preserving import checksum
from headcheck.auditing.standalone.stepping import copy_of_run
from headcheck.auditing.standalone.watching.hooks import WatchPlan
from headcheck.auditing.standalone.watching.saves import SaveHooks
from headcheck.auditing.standalone.watching.trace import Trace
from headcheck.auditing.subjects.checkpoints import Origin
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script, trace_of_run
from headcheck.support.errors import one_line
from headcheck.support.names import listed

MISSING_WEIGHTS = Fault(
    "missing-weights",
    "These weights are missing from the checkpoint, so each load silently draws them at random.",
    "Save the whole fine-tuned model, and load it with the class and layer names that saved it. If the head "
    "is meant to be new, pass --fresh.",
)
ADAPTER_WITHOUT_HEAD = Fault(
    "adapter-without-head",
    "The adapter is saved without its head, so loading it gives a random or untrained head.",
    "Set task_type in the PEFT config, list every new or trained layer in modules_to_save, and save again.",
)
HEAD_NOT_RESTORED = Fault(
    "head-not-restored",
    "The loader restores the trained head, and later code replaces it with a random one.",
    "Load with PeftModel.from_pretrained last, and do not initialise the head again.",
)
CHANGED_BY_SAVING = Fault(
    "changed-by-saving",
    "Part of the model is not in what it saves: weights left out or rounded, a tensor that is neither a "
    "parameter nor a persistent buffer, or a setting that is not in its config.",
    "Register all state, save it in the model's dtype, and record settings in the config.",
)
ADAPTER_CHANGED_BY_SAVING = Fault(
    "adapter-changed-by-saving",
    "A weight that trains is not saved, or is saved under a name or with settings that loading misreads.",
    f"Name the head in modules_to_save and not in target_modules, or save the merged model. {UPGRADE}",
)
SAVED_UNDER_WRAPPER = Fault(
    "saved-under-wrapper",
    "The state_dict is that of torch.compile's or DataParallel's wrapper, so the plain model cannot load it.",
    "Save the inner model's: model._orig_mod.state_dict(), or model.module.state_dict().",
)
SNAPSHOT_MOVES = Fault(
    "snapshot-moves",
    "state_dict() gives the weights themselves and no copy, so the best model is always the last.",
    "Keep copy.deepcopy(model.state_dict()).",
)
SAVE_FAULTS = (
    CHANGED_BY_SAVING,
    ADAPTER_CHANGED_BY_SAVING,
    SAVED_UNDER_WRAPPER,
    SNAPSHOT_MOVES,
    MISSING_WEIGHTS,
)
Load = Callable[[int], Any]  # gives the model again, under a seed


def two_loads(model: Any, call: Call, batch: Batch, load: Load) -> Pair:
    """The outputs of the model loaded under another seed, and its own."""
    return all_outputs(load(1).eval(), call, batch), all_outputs(model, call, batch)


def absent_from_checkpoint(model: Any, call: Call, names: list[str]) -> Pair:
    """Those of the named weights that the checkpoint did not have; there should be none."""
    return [name for name in names if name in model.absent_weights], []


def _backbone_of(s: Model, name: str) -> Any:
    """The transformers model from whose checkpoint a weight that is no adapter's came, if any."""
    if name in s.adapters:
        return None
    owners = [module for prefix, module in s.model.named_modules() if name.startswith(prefix)]
    return next((m for m in owners if is_a(m, "transformers") and vars(m).get("name_or_path")), None)


def _claimed(s: Model, name: str) -> bool:
    """Whether a file's model took this weight from a checkpoint that should have had it."""
    if name in s.model.absent_weights or ("modules_to_save" in name and name in s.model.restored_weights):
        return True
    backbone = _backbone_of(s, name)
    return backbone is not None and type(backbone).__name__ in (backbone.config.architectures or [])


def _checkpoint_behind(s: Model) -> Outcome:
    """For a model in memory, what the checkpoint that it came from lacks. It may have been trained since."""
    kind, name = type(s.model), getattr(s.model, "name_or_path", "")
    if not name or not kind.__module__.startswith("transformers."):
        raise Skip("the model was handed over in memory: audit its folder to check this")
    where = {"name": name, "auto": kind.__name__, "dtype": None, "device": "cpu", "local_files_only": True}
    recipe, fresh = LoadCall(load_transformer, where), s.options.fresh
    try:
        stored = recipe.loader(**where)
    except Exception as error:
        raise Skip(f"{name} cannot be loaded again ({one_line(error)})") from None
    if not (absent := [n for n in stored.absent_weights if "pooler" not in n or s.in_head(n)]):
        return f"{name} has every weight"
    found = s.meter.known(absent_from_checkpoint, absent, [], names=absent)
    fails = kind.__name__ in (stored.config.architectures or []) and not fresh
    message = f"{name} lacks {listed(absent)}."
    return Finding(MISSING_WEIGHTS, message, found, {"parameters": absent}, fails, not fresh, recipe=recipe)


def _against_second_load(s: Model, second: Any, same_weights: bool) -> Comparison:
    """The first output that differs. Unless weights were drawn, the main one stands for all."""
    short = s.rows(s.vocabulary.shortest + 1)
    batch = short if s.runs(short) else s.sample
    for output, layout in s.convention.layouts.items():
        call = s.meter.call | {"output": output, "token_axis": layout.token_axis}
        if layout.by_row or call == s.meter.call:
            found = s.meter.measure(two_loads, call, again=False, batch=batch, load=lambda _: second)
            found.arguments["load"] = True  # and not the model, which is large
            if not same_weights:  # the arithmetic is the same, so any difference at all is theirs
                found.tolerance = 0.0
            if found.wrong or same_weights:
                break
    return found


@check("checkpoint", on=Model, faults=[MISSING_WEIGHTS, ADAPTER_WITHOUT_HEAD, HEAD_NOT_RESTORED])
def checkpoint(s: Model) -> Outcome:
    """Two loads under different seeds agree, and no weight that is used was missing."""
    s.release_memory()
    origin = s.loaded.origin
    if s.loaded.load is None:
        return _checkpoint_behind(s)
    try:
        second = s.loaded.load(1).eval()
    except Exception as error:
        raise Skip(f"it cannot be loaded a second time ({one_line(error)})") from None
    theirs = dict(second.named_parameters())
    drawn = [n for n, p in s.model.named_parameters() if n in theirs and not torch.equal(p, theirs[n].to(p))]
    used = [n for n in getattr(s.model, "absent_weights", []) if origin is Origin.ADAPTER or s.in_head(n)]
    if origin is Origin.FILE:  # from_pretrained gave these, whatever later loads left out
        used = [name for name in used if _backbone_of(s, name) is None]
    names = [name for name in drawn if "original_module" not in name] or drawn or used
    found, example = _against_second_load(s, second, not drawn), {"parameters": names}
    if found.wrong:
        message = "Two loads under different seeds disagree" + (f", in {listed(drawn)}." if drawn else ".")
        example = shown_input(found) | example
    elif used:
        found = s.meter.exact(absent_from_checkpoint, names=used)
        message = f"The checkpoint lacks {listed(used)}."
    else:
        return f"{listed(drawn)} are drawn at random, and not used" if drawn else ""
    s.result.facts["fresh head"] = any(map(s.in_head, names))
    if origin is Origin.FILE and not any(_claimed(s, name) for name in names):
        message += " The file loads no checkpoint for them, so they count as new."
        from_nothing = all(name in drawn for name, p in theirs.items() if p.ndim > 1 and p.any())
        return Finding(MISSING_WEIGHTS, message, found, example, fails=False, usual=from_nothing)
    fault = MISSING_WEIGHTS
    if is_a(s.model, "peft") and not any("lora" in name for name in names):
        fault = ADAPTER_WITHOUT_HEAD
        if set(names) <= set(getattr(s.model, "restored_weights", [])):
            fault = HEAD_NOT_RESTORED
            message += " The adapter holds the trained head, and it reloads as random."
    fresh = s.options.fresh or (s.loaded.headless and origin is Origin.CHECKPOINT and s.options.data)
    only_head = all(s.in_head(name) for name in names if name in drawn and "pooler" not in name)
    return Finding(fault, message, found, example, fails=not (fresh and only_head))


def outputs_of_both(new: Any, old: Any, call: Call, batch: Batch) -> Pair:
    """The outputs of a model that was loaded, in the dtypes of the one that was saved, and that one's."""
    own = dict([*old.named_parameters(), *old.named_buffers()])
    for name, tensor in [*new.named_parameters(), *new.named_buffers()]:
        tensor.data = tensor.data.to(own.get(name, tensor))
    return all_outputs(new.eval(), call, batch), all_outputs(old, call, batch)


def saved_and_loaded(model: Any, call: Call, batch: Batch, how: str, load: Load | None = None) -> Pair:
    """The outputs after saving and loading, and before."""
    torch.manual_seed(1)
    options: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if how == "sentence-transformers":
            model.save(folder, create_model_card=False)
            options["model_kwargs"] = {dtype_keyword(): next(model.parameters()).dtype}
            options["trust_remote_code"] = getattr(model, "trust_remote_code", False)
            new = type(model)(folder, device=str(model.device), **options)
        elif how == "save_pretrained":
            model.save_pretrained(folder)
            if is_a(model, "transformers", "PreTrainedModel"):
                options["attn_implementation"] = model.config._attn_implementation
            new = type(model).from_pretrained(folder, **options)
        else:
            torch.save(model.state_dict(), file := Path(folder, "weights.pt"))
            new = load(1) if load else copy.deepcopy(model)
            for p in new.parameters():
                if p.requires_grad and not load:
                    p.data.normal_(std=0.02)  # as a new instance's would be
            new.load_state_dict(torch.load(file, mmap=True, weights_only=True), strict=False)
        return outputs_of_both(new, model, call, batch)


def with_base(model: Any, call: Call, load: Load | None) -> tuple[Any, Any]:
    """The PeftModel in a model, and the base that it was made on. With `load`, both are built again."""
    import peft

    bases: list[Any] = []
    if load:
        with intercepting(peft.PeftModel, lambda named: bases.append(copy.deepcopy(named["model"]))):
            rebuilt = load(1)
        model, bases = (rebuilt, bases) if len(bases) == 1 else (model, [])
    model = model.get_submodule(call.get("part", ""))
    old = model.get_base_model()
    if bases:
        return model, bases[0]
    if getattr(old, "name_or_path", "") and "part" not in call:
        options = {"config": copy.deepcopy(old.config), dtype_keyword(): old.dtype}
        return model, type(old).from_pretrained(old.name_or_path, ignore_mismatched_sizes=True, **options)
    if changes_its_base(model):
        raise Skip("the adapter changed its base model when it was made: audit the function that builds it")
    base = copy_module(model)
    return model, base.unload() if hasattr(base, "unload") else base.get_base_model()


def loaded_from(folder: str | Path, model: Any, base: Any = None) -> Any:
    """What a folder holds, as a model of this one's class, or as its adapter on a base."""
    torch.manual_seed(2)
    if base is None:
        return type(model).from_pretrained(folder, attn_implementation=model.config._attn_implementation)
    peft, name = sys.modules["peft"], model.active_adapter
    return peft.PeftModel.from_pretrained(base, Path(folder, "" if name == "default" else name), name)


def adapter_saved_and_loaded(model: Any, call: Call, batch: Batch, load: Load | None = None) -> Pair:
    """The same for an adapter, moved as in training and loaded onto the base that it was made on."""
    model, base = with_base(model, call, load)
    with cast(model, None), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        move_weights(model, 0.25)
        model.save_pretrained(folder)
        return outputs_of_both(loaded_from(folder, model, base), model.eval(), call, batch)


def changed_outputs(model: Any, loaded: Any, how: str, is_adapter: bool) -> Finding | str:
    """What a run's save comes to, from its model and the one that was loaded from it."""
    found = Comparison.of(*outputs_of_both(loaded, model.eval(), *tokens_for(model)))
    if not found.allow(0.0, magnitude(found.expected), SMALLEST_SHARE).wrong:
        return how
    off = relative_gap(found.got, found.expected)
    message = f"Trained, saved {how} and loaded, the outputs are {off:.2%} off."
    return Finding(
        ADAPTER_CHANGED_BY_SAVING if is_adapter else CHANGED_BY_SAVING, message, found, {"saved": how}
    )


def unsaved(model: Any, trace: Trace) -> Finding | str | None:
    """Look in all that was saved for each weight that training changed: by its values, or else its name."""
    firsts = {key: sums[0] for key, sums in trace.checksums.items()}
    saves = [save for save in trace.saves if not save.weights.items() <= firsts.items()]
    keys = {re.sub(r"\.(default|modules_to_save)", "", key) for save in saves for key in save.tensors}
    values = {value for save in saves for value in save.tensors.values()}
    kept, stale, missing = list[str](), list[str](), list[str]()
    for name, p in model.named_parameters():
        first, *later = trace.checksums.get(id(p), [0])
        if not saves or saves[-1].weights.get(id(p), first) == first:
            continue
        plain = re.sub(r"\.(default|modules_to_save|base_layer)", "", name)
        is_named = any(f".{key}".endswith(f".{plain}") for key in keys)
        is_named |= any(plain.endswith(f".{key}") for key in keys if "." in key)
        if values & ({*later, *(save.weights.get(id(p)) for save in saves)} - {first}):
            kept.append(name)
        elif is_named:
            (stale if first in values else kept).append(name)
        else:
            missing.append(name)
    if stale:
        message = f"What is saved has these weights as they were before training: {listed(stale)}."
        return finding(CHANGED_BY_SAVING, message)
    if missing and not values and any(save.folder for save in saves):
        return finding(CHANGED_BY_SAVING, "What save_pretrained writes holds no weights.")
    frozen = {checksum(p): name for name, p in model.named_parameters() if not p.requires_grad}
    whole_base = bool(frozen) and values >= frozen.keys()  # or else the adapters may have been merged into it
    if missing and (kept or whole_base):
        message = f"These weights train, and are in nothing that is saved: {listed(missing)}."
        return finding(CHANGED_BY_SAVING, message)
    return "every weight that trains is saved" if kept else None


def saved_by_trainer(run: Run) -> Finding | str | None:
    """A copy's weights are moved as by training, and saved by the trainer's own `save_model`."""
    adapted = part_of(run.model, "peft", "PeftModel")
    with copy_of_run(run, run.ragged(2), 2) as (parts, _), tempfile.TemporaryDirectory() as folder:
        model, base = parts["model"], None
        if adapted is run.model:
            model, base = with_base(run.model, {"part": ""}, run.make and run.load)
            model, base = (copy_module(one, shrink=run.shrink) for one in (model, base))
            parts.update(model=model, model_wrapped=model)
        with SaveHooks(trace := Trace(), WatchPlan()):
            trace.follow(model.parameters())
            move_weights(model, 0.25)
            parts["itself"].save_model(folder)
        if base is None and model is not head_model(model):
            return unsaved(model, trace)
        return changed_outputs(model, loaded_from(folder, model, base), "by save_model", base is not None)


def saved_by_script(folder: Path, model: Any) -> Finding | str | None:
    """The folder that a script's `save_pretrained` wrote, if it holds the whole of this model."""
    is_adapter, inner = (folder / "adapter_config.json").exists(), head_model(model)
    if is_adapter and is_a(model, "peft", "PeftModel"):
        new = loaded_from(folder, model, with_base(model, {}, None)[1])
    elif not is_adapter and inner in (model, getattr(model, "get_base_model", bool)()):
        new = loaded_from(folder, inner)
    else:
        return None
    return changed_outputs(model, new, "by the script", is_adapter)


def watched_saves(run: Run) -> Iterator[Finding | str | None]:
    """What a script or a loop was seen to save and to load."""
    trace = trace_of_run(run)
    model, folder = trace.modules[0], run.watched and run.watched.folder
    converts = model is head_model(model) and any(save.folder for save in trace.saves)
    lost = None if converts else unsaved(model, trace)
    if folder and not isinstance(lost, Finding):
        lost = saved_by_script(folder, model) or lost
    yield lost
    for use in trace.moved_snapshots[:1]:
        yield finding(SNAPSHOT_MOVES, f"A state_dict that was {use}, and has changed with the model.")
    for name, key in trace.misnamed[:1]:
        message = f"load_state_dict leaves {name} as it was, since the checkpoint calls it {key}."
        yield finding(MISSING_WEIGHTS, message)
    source, keys = (
        run.watched.source if run.watched else "",
        {k for save in trace.saves for k in save.tensors},
    )
    for prefix in ("_orig_mod.", "module."):
        is_wrapped = any(prefix + name in keys for name, _ in model.named_parameters())
        if is_wrapped and not re.search(f"[\"']{prefix[:-1]}", source):
            message = f"The saved keys begin with {prefix!r}, which the model's own do not."
            yield finding(SAVED_UNDER_WRAPPER, message, "load_state_dict" not in source)


@check("round-trip", on=(Run, Script), faults=SAVE_FAULTS)
def own_save(run: Run) -> Outcome:
    """What the run's own save writes loads to the same outputs, and what it loads arrives."""
    outcomes = [saved_by_trainer(run)] if run.trainer is not None else []
    if run.watched or run.trainer is None:
        outcomes += watched_saves(run)
    if not any(outcomes):
        raise Skip("the run was not seen to save its trained weights")
    return filter(None, outcomes)


def _adapter_round_trip(s: Model) -> Outcome:
    meter, batch = adapter_probe(s)
    load = (s.loaded.load or s.loaded.build) if changes_its_base(s.model) else None
    found = meter.exact(adapter_saved_and_loaded, batch=batch, load=load)
    if not found.allow(0.0, magnitude(found.expected), SMALLEST_SHARE).wrong:
        return "as an adapter"
    off = f"{relative_gap(found.got, found.expected):.2%} off"
    message = f"Trained, saved and loaded onto its base, the adapter's outputs are {off}."
    if loose := [name for name in s.anatomy.head if not re.search("modules_to_save|lora|pooler", name)]:
        return Finding(ADAPTER_WITHOUT_HEAD, f"{message} It does not save {listed(loose)}.", found)
    return Finding(CHANGED_BY_SAVING, message, found)


@check("round-trip", on=Model, needs=["checkpoint"], faults=[CHANGED_BY_SAVING, ADAPTER_WITHOUT_HEAD])
def round_trip(s: Model) -> Outcome:
    """Saving and loading changes no output. An adapter's weights are first moved, as by training."""
    if s.is_function:
        raise Skip("a function is not saved: audit its module")
    if s.loaded.origin is Origin.ADAPTER and s.earlier["checkpoint"].found(ADAPTER_WITHOUT_HEAD):
        raise Skip("the stored adapter is already incomplete")
    s.release_memory()
    if is_a(s.model, "peft", "PeftModel"):
        return _adapter_round_trip(s)
    ways, errors, load = ["state_dict"], [], s.loaded.load
    if is_a(s.model, "sentence_transformers") and hasattr(s.model, "save_pretrained"):
        ways.insert(0, "sentence-transformers")
    elif all(callable(getattr(s.model, name, None)) for name in ("save_pretrained", "from_pretrained")):
        ways.insert(0, "save_pretrained")
    for how in ways:
        try:
            found = s.meter.measure(saved_and_loaded, again=False, batch=s.sample, how=how, load=load)
        except ModelError as error:
            errors.append(error)
            continue
        message = f"Saved and loaded through {how}, the model gives other outputs."
        return Finding(CHANGED_BY_SAVING, message, found) if found.wrong else f"through {how}"
    raise Skip(f"it cannot be saved and loaded ({errors[0]})")
