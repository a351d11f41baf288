"""What is saved: weights missing from a checkpoint, a round trip through disk, and merged adapters."""

import re

import torch

from headcheck.auditing.findings import Evidence, Inapplicable, ModelError, Outcome, Recipe, Skip
from headcheck.auditing.meter import HALF
from headcheck.auditing.portable import storing
from headcheck.auditing.portable.calling import Batch, gap, outputs
from headcheck.auditing.portable.loading import load_transformer
from headcheck.auditing.signatures import is_a
from headcheck.auditing.subject import Origin, Subject
from headcheck.support.names import listed


def _shortest(s: Subject) -> Batch:
    try:
        s.meter.run(outputs, batch=(batch := s.rows(s.vocabulary.shortest + 1)))
    except ModelError:
        return s.sample
    return batch


def _claimed(s: Subject, name: str) -> bool:
    """Whether a file's model took this weight from a checkpoint that should have had it."""
    if name in getattr(s.model, "absent_weights", []):
        return True
    if "modules_to_save" in name and name in getattr(s.model, "restored_weights", []):
        return True
    for prefix, module in s.model.named_modules():
        if name.startswith(prefix) and is_a(module, "transformers") and vars(module).get("name_or_path"):
            return type(module).__name__ in (module.config.architectures or []) and name not in s.adapters
    return False


def _pretrained(s: Subject, name: str) -> bool:
    """Whether a file's model has this weight from `from_pretrained`, whatever later loads left out."""
    modules = s.model.named_modules() if s.loaded.origin is Origin.FILE and name not in s.adapters else ()
    return any(
        name.startswith(p) and is_a(m, "transformers") and vars(m).get("name_or_path") for p, m in modules
    )


def _checkpoint_behind(s: Subject) -> Outcome:
    """For a model in memory, what the checkpoint that it came from lacks. It may have been trained since."""
    kind, name = type(s.model), getattr(s.model, "name_or_path", "")
    if not name or not kind.__module__.startswith("transformers."):
        raise Skip("the model was handed over in memory: audit its folder to check this")
    arguments = {
        "name": name,
        "auto": kind.__name__,
        "dtype": None,
        "device": "cpu",
        "local_files_only": True,
    }
    try:
        stored = load_transformer(**arguments)  # type: ignore[arg-type]
    except Exception as error:
        raise Skip(f"{name} cannot be loaded again ({ModelError(error)})") from None
    absent = [n for n in stored.absent_weights if "pooler" not in n or n.rpartition(".")[0] in s.anatomy.head]
    if not absent:
        return f"{name} has every weight"
    found = Evidence(
        storing.absent_from_checkpoint,
        {},
        {"names": absent},
        dtype=s.dtype,
        got=absent,
        expected=[],
        error=len(absent),
    )
    found.recipe = Recipe(load_transformer, arguments)
    fails = kind.__name__ in (stored.config.architectures or []) and not s.options.fresh
    return s.finding(
        "missing-weights",
        f"{name} lacks {listed(absent)}.",
        found,
        fails,
        usual=not s.options.fresh,
        parameters=absent,
    )


def checkpoint(s: Subject) -> Outcome:
    """Two loads under different seeds agree, and no weight that is used was missing."""
    load = s.loaded.load
    if load is None:
        return _checkpoint_behind(s)
    batch = _shortest(s)
    try:
        second = load(1).eval()
    except Exception as error:
        raise Skip(f"it cannot be loaded a second time ({ModelError(error)})") from None
    theirs = dict(second.named_parameters())
    drawn = [n for n, p in s.model.named_parameters() if n in theirs and not torch.equal(p, theirs[n].to(p))]
    for output, layout in s.convention.layouts.items():
        call = s.meter.call | {"output": output, "token_axis": layout.token_axis}
        if layout.by_row or call == s.meter.call:
            found = s.meter.measure(
                storing.two_loads, call, again=False, batch=batch, load=lambda _, m=second: m
            )
            found.arguments["load"] = True
            # With the same weights the arithmetic is the same, so any difference at all is theirs.
            found.tolerance = 0.0 if drawn else found.tolerance
            if found.wrong or not drawn:
                break
    absent = [name for name in getattr(s.model, "absent_weights", []) if not _pretrained(s, name)]
    used = [n for n in absent if s.loaded.origin is Origin.ADAPTER or n.rpartition(".")[0] in s.anatomy.head]
    if not found.wrong and not used:
        return f"{listed(drawn)} are drawn at random, and not used" if drawn else ""
    if found.wrong:
        message = "Two loads under different seeds disagree" + (f", in {listed(drawn)}." if drawn else ".")
    else:
        found = s.meter.exact(storing.absent_from_checkpoint, names=used)
        message = f"The checkpoint lacks {listed(used)}."
    names = [name for name in drawn if "original_module" not in name] or drawn or used
    s.facts.fresh_head = any(name.rpartition(".")[0] in s.anatomy.head for name in names)
    meant = s.options.fresh or (
        s.loaded.headless and s.loaded.origin is Origin.CHECKPOINT and bool(s.options.data)
    )
    meant = meant and all(
        name.rpartition(".")[0] in s.anatomy.head for name in names if name in drawn and "pooler" not in name
    )
    new = s.loaded.origin is Origin.FILE and not any(_claimed(s, name) for name in names)
    if new:
        message, meant = f"{message} The file loads no checkpoint for them, so they count as new.", True
    adapter = s.loaded.origin is Origin.ADAPTER or (is_a(s.model, "peft") and not new)
    fault = (
        "adapter-without-head" if adapter and not any("lora" in name for name in names) else "missing-weights"
    )
    if fault != "missing-weights" and set(names) <= set(getattr(s.model, "restored_weights", [])):
        fault, message = (
            "head-not-restored",
            f"{message} The adapter holds the trained head, and it reloads as random.",
        )
    from_nothing = new and all(name in drawn for name, p in theirs.items() if p.ndim > 1 and p.any())
    finding = s.finding(fault, message, found, not meant, usual=from_nothing)
    finding.counterexample = ({} if "names" in finding.counterexample else finding.counterexample) | {
        "parameters": names
    }
    return finding


def _ways_to_save(s: Subject) -> list[str]:
    if is_a(s.model, "peft", "PeftModel"):
        return ["adapter"]
    if is_a(s.model, "sentence_transformers") and hasattr(s.model, "save_pretrained"):
        return ["sentence-transformers", "state_dict"]
    own = all(callable(getattr(s.model, name, None)) for name in ("save_pretrained", "from_pretrained"))
    return ["save_pretrained"] * own + ["state_dict"]


def round_trip(s: Subject) -> Outcome:
    """Saving and loading changes no output."""
    if s.is_function:
        raise Skip("a function is not saved: audit its module")
    if s.loaded.origin is Origin.ADAPTER and "adapter-without-head" in s.faults:
        raise Skip("the stored adapter is already incomplete")
    problem = None
    for how in _ways_to_save(s):
        load = s.loaded.load if how == "state_dict" else None
        try:
            found = s.meter.measure(storing.saved_and_loaded, again=False, batch=s.sample, how=how, load=load)
        except ModelError as error:
            problem = problem or error
            continue
        if not found.wrong:
            return f"through {how}" if how != "adapter" else "as an adapter"
        if how != "adapter":
            return s.finding(
                "changed-by-saving", f"Saved and loaded through {how}, the model gives other outputs.", found
            )
        loose = [n for n in s.anatomy.head if not re.search("modules_to_save|lora|pooler", n)]
        message = "Trained, saved and loaded onto its base, the adapter gives other outputs."
        if loose:
            return s.finding("adapter-without-head", f"{message} It does not save {listed(loose)}.", found)
        return s.finding("changed-by-saving", message, found)
    raise Skip(f"it cannot be saved and loaded ({problem})")


def merge(s: Subject) -> Outcome:
    """Merging the adapters of a copy changes no output."""
    if not s.adapters or s.is_function:
        raise Inapplicable("there are no adapters")
    if not any(storing.merger(module) or hasattr(module, "folded") for module in s.model.modules()):
        raise Skip(f"no layer has a method to merge with ({', '.join(storing.MERGES)})")
    try:
        found = s.meter.measure(storing.merged_and_not, again=False, batch=s.sample, adapters=s.adapters)
    except ModelError as error:
        raise Skip(f"the adapters cannot be merged ({error})") from None
    if found.wrong and s.meter.dtype not in HALF:  # the copy's adapters may be larger, and so may its noise
        found.tolerance = max(found.tolerance, 1e-4 * gap(found.expected, 0 * found.expected))
    if found.wrong:
        return s.finding(
            "merge-changes-output", "Merging the adapters into a copy changes its output.", found
        )
    return ""
