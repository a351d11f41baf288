"""A trained adapter gives the same outputs merged, rescaled and combined."""

import contextlib
import copy
from dataclasses import replace
from typing import Any

import torch

from headcheck.auditing.check import UPGRADE, Fault, Finding, Inapplicable, ModelError, Outcome, Skip, check
from headcheck.auditing.comparison import SMALLEST_SHARE, gap, magnitude, relative_gap
from headcheck.auditing.standalone.calling import Batch, Call, Pair, all_outputs, head_model, is_a, part_of
from headcheck.auditing.standalone.copying import adapter_names, copy_module, jitter, move_weights
from headcheck.auditing.subjects.checkpoints import Origin
from headcheck.auditing.subjects.meter import ModelMeter
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.refusals import too_large
from headcheck.auditing.subjects.run import Run
from headcheck.oracles.lora import lora_merge

MERGE_CHANGES_OUTPUT = Fault(
    "merge-changes-output",
    "Merging does not add what the adapter computes: alpha / r is left out, the product is transposed or "
    "added twice, or the weight is shared with another layer.",
    "Add (alpha / r) * B @ A to a copy of the weight, once, and stop applying the adapter.",
)
UNMERGE_CHANGES_OUTPUT = Fault(
    "unmerge-changes-output",
    "Unmerging does not undo all that merging did.",
    f"Merge a copy, and keep the original. {UPGRADE}",
)
RESCALE_CHANGES_OUTPUT = Fault(
    "rescale-changes-output",
    "The scale is computed anew as alpha / r, without rsLoRA's square root or a layer's own alpha.",
    f"Multiply layer.scaling yourself, and restore it. {UPGRADE}",
)
DISABLING_CHANGES_OUTPUT = Fault(
    "disabling-changes-output",
    "Switching the adapter off changes state that switching it on does not restore.",
    f"Use a copy of the base model in place of disable_adapter(). {UPGRADE}",
)
COMBINING_CHANGES_OUTPUT = Fault(
    "combining-changes-output",
    "The combined adapter gets another scale than its parts had, as with rsLoRA or alpha_pattern.",
    f"Merge each adapter into the base in turn. {UPGRADE}",
)
MERGES = ("merge_and_unload", "merge_adapter", "merge_adapters", "merge_lora", "merge_weights", "merge")
# add_weighted_adapter has no meaning for what these settings add.
NOT_COMBINED = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices")


def changes_its_base(model: Any) -> bool:
    """Whether making a PeftModel's adapter changed the base model, as PiSSA does."""
    return getattr(model.active_peft_config, "init_lora_weights", True) not in (True, False, "gaussian")


def merger(module: Any) -> Any:
    """The module's method for merging adapters, if it has one."""
    return next((getattr(module, name) for name in MERGES if callable(getattr(module, name, None))), None)


def merged(model: Any) -> Any:
    """The model with its adapters folded in, by whatever method it or its layers have for that."""
    if merge := merger(model):
        result = merge()
        return result if isinstance(result, torch.nn.Module) else model
    for name, module in model.named_children():
        new = module.folded(module.scale) if hasattr(module, "folded") else merged(module)
        model.add_module(name, new)
    return model


def scaled(model: Any) -> list[Any]:
    """The layers whose adapter has a scale."""
    layers = [m for m in model.modules() if hasattr(m, "set_scale") and m.active_adapters[0] in m.scaling]
    if not layers:
        raise Skip("this kind of adapter has no scale")
    return layers


def halved(model: Any) -> Any:
    """A context in which the adapter counts half."""
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0.5)


def after_operation(model: Any, call: Call, batch: Batch, operation: str) -> Pair:
    """The outputs of a trained copy after a Python statement that should change none, and before it."""
    model = trained_copy(model, call)
    before = all_outputs(model, call, batch)
    names = {"model": model, "scaled": scaled, "halved": halved, "merged": merged, "jitter": jitter}
    names["run"] = lambda: all_outputs(model, call, batch)
    with torch.no_grad():
        exec(operation, names)
    return all_outputs(names["model"].eval(), call, batch), before


def trained_copy(model: Any, call: Call) -> Any:
    """A float32 copy whose trainable weights have moved, and whose adapters are not zero."""
    torch.manual_seed(1)
    twin = copy_module(model.get_submodule(call.get("part", "")), shrink=call.get("shrink", False)).eval()
    move_weights(twin, 0.25)
    for p in map(twin.get_parameter, adapter_names(twin)):
        if not p.any():
            p.data.normal_(std=0.02)
    return twin


def peft_model(s: Model | Run) -> Any:
    """The PeftModel that a model is, or that a run trains."""
    model = part_of(s.model, "peft", "PeftModel")
    if model is None or (isinstance(s, Model) and model is not s.model):
        raise Inapplicable("there is no PeftModel")
    return model


def with_trained_tokens(model: Any, batch: Batch) -> Batch:
    """A copy of a batch, with the tokens whose embeddings the model's adapter trains."""
    batch = copy.deepcopy(batch)
    for config in getattr(part_of(model, "peft", "PeftModel"), "peft_config", {}).values():
        tokens = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None)
        tokens = [i for some in tokens.values() for i in some] if isinstance(tokens, dict) else tokens
        for place, token in zip(range(1, len(batch["ids"][0]) - 1), tokens or (), strict=False):
            batch["ids"][0][place] = token
    return batch


def tokens_for(model: Any) -> tuple[Call, Batch]:
    """A call and a batch for a run's transformers model, with or without an adapter."""
    if (inner := head_model(model)) is None:
        raise Skip("the adapter is not on a transformers model")
    size = min(inner.config.get_text_config().vocab_size, 1000)
    ids = torch.randint(min(4, size - 1), size, (4, 12), generator=torch.Generator().manual_seed(0))
    batch = with_trained_tokens(model, {"ids": ids.tolist(), "mask": torch.ones_like(ids).tolist()})
    decoder = ", decoder_input_ids=ids" if inner.config.is_encoder_decoder else ""
    # A mixture of experts may give its routers' loss first.
    forward = f"next(t for t in model(input_ids=ids, attention_mask=mask{decoder})[:] if t.ndim)"
    return {"forward": forward, "output": "output", "device": str(inner.device)}, batch


def adapter_probe(s: Model | Run) -> tuple[ModelMeter, Batch]:
    """A meter of the adapted model, and a batch for it."""
    if isinstance(s, Model):
        return s.meter, with_trained_tokens(s.model, s.sample)
    call, batch = tokens_for(model := peft_model(s))
    s.need_room()
    part = next(name for name, module in s.model.named_modules() if module is model)
    return ModelMeter(s.model, call | {"part": part, "shrink": s.shrink}, "float32"), batch


def _unchanged_by(s: Model | Run, operations: dict[str, Fault]) -> list[Finding | str]:
    """Apply each operation to a copy of its own, and give a finding for each fault that shows."""
    meter, batch = adapter_probe(s)
    if isinstance(s, Model):
        s.release_memory()
        if reason := too_large([s.model], copies=1):
            raise Skip(reason)
    noise = meter.exact(after_operation, batch=batch, operation="jitter(model)").error
    findings: dict[Fault, Finding] = {}
    errors = []
    for operation, fault in operations.items():
        try:
            found = replace(meter.exact(after_operation, batch=batch, operation=operation), dtype="float32")
        except (Skip, ModelError) as error:  # not every method of PEFT offers every operation
            errors.append(f"`{operation}`: {error}")
            continue
        if found.allow(noise, magnitude(found.expected), SMALLEST_SHARE).wrong:
            off = relative_gap(found.got, found.expected)
            message = f"After `{operation}`, a trained adapter's outputs are {off:.2%} off."
            findings.setdefault(fault, Finding(fault, message, found, {"operation": operation}))
    if len(errors) == len(operations):
        raise Skip(errors[0])
    made = f"after {len(operations) - len(errors)} of {len(operations)} operations"
    return [*findings.values(), made if len(operations) > 1 else ""]


def merged_otherwise(model: Any, call: Call) -> list[str]:
    """The plain LoRA layers whose merged weight is not the oracle's."""
    twin, expected = trained_copy(model, call), {}
    for name, layer in twin.named_modules():
        if is_a(layer, "peft", "Linear") and hasattr(layer, "lora_A") and not any(layer.use_dora.values()):
            adapter = layer.active_adapters[0]
            down, up = (factor[adapter].weight.cpu() for factor in (layer.lora_A, layer.lora_B))
            weight = layer.weight.T if layer.fan_in_fan_out else layer.weight
            alpha = layer.scaling[adapter] * len(down)
            expected[name] = weight, torch.tensor(lora_merge(weight.cpu(), down, up, alpha))
    twin.base_model.merge_adapter()
    return [
        name for name, (got, want) in expected.items() if gap(got, want) > SMALLEST_SHARE * magnitude(want)
    ]


@check("merge", on=(Model, Run), faults=[MERGE_CHANGES_OUTPUT, UNMERGE_CHANGES_OUTPUT])
def merge(s: Model | Run) -> Outcome:
    """Merging a trained copy's adapters changes no output, and nor does unmerging a `PeftModel`'s."""
    if isinstance(s, Model) and not is_a(s.model, "peft", "PeftModel"):
        if not s.adapters or s.is_function:
            raise Inapplicable("there are no adapters")
        if not any(merger(module) or hasattr(module, "folded") for module in s.model.modules()):
            raise Skip(f"no layer has a method to merge with ({', '.join(MERGES)})")
        return _unchanged_by(s, {"model = merged(model)": MERGE_CHANGES_OUTPUT})
    if peft_model(s).active_peft_config.is_prompt_learning:
        raise Inapplicable("a learned prompt cannot be merged")
    operations = {
        "model = model.merge_and_unload()": MERGE_CHANGES_OUTPUT,
        "model = model.merge_and_unload(safe_merge=True)": MERGE_CHANGES_OUTPUT,
        "model.base_model.merge_adapter()": MERGE_CHANGES_OUTPUT,
        "model.base_model.merge_adapter(); model.base_model.unmerge_adapter()": UNMERGE_CHANGES_OUTPUT,
    }
    outcome = _unchanged_by(s, operations)
    if isinstance(first := outcome[0], Finding) and first.fault is MERGE_CHANGES_OUTPUT:
        with contextlib.suppress(ModelError):
            layers = adapter_probe(s)[0].run(merged_otherwise)
            first.example["layers whose weight is not W + scale B A"] = layers
    return outcome


def _trainable_peft_model(s: Model | Run) -> Any:
    if isinstance(s, Model) and s.loaded.origin is Origin.ADAPTER:
        raise Inapplicable("a stored adapter is loaded for inference")
    return peft_model(s)


@check("rescale", on=(Model, Run), faults=[RESCALE_CHANGES_OUTPUT, DISABLING_CHANGES_OUTPUT])
def rescale(s: Model | Run) -> Outcome:
    """Nor does scaling a trained PEFT adapter by 1, scaling it and back, or switching it off and on."""
    _trainable_peft_model(s)
    rescalings = [
        "for layer in scaled(model): layer.set_scale(layer.active_adapters[0], 1.0)",
        "for layer in scaled(model): layer.scale_layer(2.0); layer.unscale_layer(2.0)",
        "for layer in scaled(model): layer.scale_layer(2.0); layer.unscale_layer()",
        "with halved(model): run()",
    ]
    disabling = {"with model.disable_adapter(): run()": DISABLING_CHANGES_OUTPUT}
    return _unchanged_by(s, dict.fromkeys(rescalings, RESCALE_CHANGES_OUTPUT) | disabling)


@check("combine", on=(Model, Run), faults=[COMBINING_CHANGES_OUTPUT])
def combine(s: Model | Run) -> Outcome:
    """Nor does a weighted sum of that adapter alone, with weight 1."""
    config = (model := _trainable_peft_model(s)).active_peft_config
    plain = hasattr(config, "init_lora_weights") and not changes_its_base(model)
    if not plain or any(getattr(config, key, None) for key in NOT_COMBINED):
        raise Inapplicable("only plain LoRA adapters are combined")
    add = "model.add_weighted_adapter([model.active_adapter], [1.0], 'sum', combination_type='linear')"
    return _unchanged_by(s, {f"{add}; model.set_adapter('sum')": COMBINING_CHANGES_OUTPUT})
