"""Checks that a trained PEFT adapter gives the same outputs saved, merged and rescaled."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headcheck.auditing.training.portable.copying import copy_module, move_weights
from headcheck.auditing.training.portable.results import (
    Difference,
    DoesNotApply,
    NotRun,
    Verdict,
    relative_gap,
)
from headcheck.auditing.training.portable.setups import Setup, comes_from, head_model
from headcheck.auditing.training.portable.stepping import SMALLEST_DIFFERENCE, TIMES_THE_NOISE

# Each changes a model in a way that should change no output, and returns the model to call.
Change = Callable[[Any], Any]
PLAIN_STARTS = (True, False, "gaussian")  # the others change the base model
# add_weighted_adapter has no meaning for what these settings add.
NOT_COMBINED = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices")


def peft_model(setup: Setup) -> Any:
    """The run's own PeftModel."""
    parts = setup.model.modules() if setup.model is not None else ()
    if (model := next((part for part in parts if comes_from(part, "peft", "PeftModel")), None)) is None:
        raise DoesNotApply("there is no PeftModel")
    return model


def adapted_copy(setup: Setup, trained: bool = True) -> Any:
    """A copy of the run's PeftModel in eval mode, with its adapters moved as training would move them."""
    model = peft_model(setup)
    if setup.no_copy:
        raise NotRun(setup.no_copy)
    model = copy_module(model, shrink=setup.shrink).eval()
    if trained:
        move_weights(model, 0.25)
    return model


def probe_ids(model: Any) -> Tensor:
    """A fixed batch of ids, among which are the tokens whose embeddings the adapter trains."""
    inner = head_model(model)
    if inner is None:
        raise NotRun("the adapter is not on a transformers model")
    size = min(inner.config.get_text_config().vocab_size, 1000)
    ids = torch.randint(min(4, size - 1), size, (4, 12), generator=torch.Generator().manual_seed(0))
    for config in model.peft_config.values():
        tokens = (
            getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
        )
        tokens = [i for part in tokens.values() for i in part] if isinstance(tokens, dict) else tokens
        ids[0, : len(tokens[:12])] = torch.tensor(tokens[:12], dtype=ids.dtype)
    return ids.to(inner.device)


def adapter_outputs(model: Any, ids: Tensor) -> Tensor:
    """The logits, or the states if there is no head."""
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs |= {"decoder_input_ids": ids} if head_model(model).config.is_encoder_decoder else {}
    with torch.no_grad():
        output: Tensor = model.eval()(**inputs)[0].float()
    return output


def unchanged_by(setup: Setup, changes: dict[tuple[str, str], Change]) -> Verdict:
    """Apply each change, keyed by its fault and its name, to a copy of its own, and compare the outputs."""
    trained = adapted_copy(setup)
    ids = probe_ids(trained)  # once: a merged model no longer says which tokens it trained
    expected, rounded = adapter_outputs(trained, ids), copy_module(trained)
    for p in rounded.parameters():
        if p.is_floating_point():
            p.data *= 1 + torch.finfo(p.dtype).eps * torch.randn_like(p)
    setup.memo["adapter noise"] = relative_gap(adapter_outputs(rounded, ids), expected)
    tolerance = max(SMALLEST_DIFFERENCE, TIMES_THE_NOISE * setup.memo["adapter noise"])
    found: dict[str, Difference] = {}
    done, refusal = [], "nothing applies"
    for (fault, name), change in changes.items():
        try:
            error = relative_gap(adapter_outputs(change(copy_module(trained)), ids), expected)
        except Exception as problem:  # not every method of PEFT offers every operation
            refusal = (
                str(problem)
                if isinstance(problem, NotRun)
                else f"{name} raised {type(problem).__name__}: {str(problem)[:200]}"
            )
            continue
        done.append(name)
        if error > tolerance:
            message = f"After {name}, a trained adapter's outputs are {error:.2%} off."
            found.setdefault(fault, Difference(fault, message, error, tolerance, {"operation": name}))
    if not done:
        raise NotRun(refusal)
    return list(found.values()) or "; ".join(done)


def adapter_round_trip(setup: Setup) -> Verdict:
    """A trained adapter, saved and loaded onto the model that it was made from, gives the same outputs."""
    peft_model(setup)
    setup = setup.again if setup.make and setup.again.base is not None else setup

    def base() -> Any:
        if setup.base is not None:
            return copy_module(setup.base, shrink=setup.shrink)
        model = adapted_copy(setup, trained=False)
        if getattr(model.active_peft_config, "init_lora_weights", True) not in PLAIN_STARTS:
            raise NotRun(
                "the adapter changed its base model when it was made: audit the function that builds it"
            )
        return model.unload() if hasattr(model, "unload") else model.get_base_model()

    def reload(model: Any) -> Any:
        from peft import PeftModel

        name = model.active_adapter
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            torch.manual_seed(2)
            return PeftModel.from_pretrained(
                base(), str(Path(folder, "" if name == "default" else name)), name
            )

    return unchanged_by(setup, {("adapter-changed-by-saving", "save_pretrained and from_pretrained"): reload})


def adapter_merge(setup: Setup) -> Verdict:
    """Merging a trained adapter, and unmerging it again, changes no output."""
    if peft_model(setup).active_peft_config.is_prompt_learning:
        raise DoesNotApply("a learned prompt cannot be merged")

    def in_place(*methods: str) -> Change:
        return lambda model: [getattr(model.base_model, method)() for method in methods] and model

    return unchanged_by(
        setup,
        {
            ("merge-changes-output", "merge_and_unload()"): lambda model: model.merge_and_unload(),
            ("merge-changes-output", "merge_and_unload(safe_merge=True)"): lambda model: (
                model.merge_and_unload(safe_merge=True)
            ),
            ("merge-changes-output", "merge_adapter()"): in_place("merge_adapter"),
            ("unmerge-changes-output", "merge_adapter() and unmerge_adapter()"): in_place(
                "merge_adapter", "unmerge_adapter"
            ),
        },
    )


def adapter_rescale(setup: Setup) -> Verdict:
    """Scaling a trained adapter by 1, scaling it and back, or switching it off and on changes no output."""

    def on_layers(*calls: Callable[[Any], Any]) -> Change:
        def change(model: Any) -> Any:
            layers = [
                m for m in model.modules() if hasattr(m, "set_scale") and m.active_adapters[0] in m.scaling
            ]
            if not layers:
                raise DoesNotApply("this kind of adapter has no scale")
            for layer in layers:
                for call in calls:
                    call(layer)
            return model

        return change

    def leaving(context: Callable[[Any], contextlib.AbstractContextManager[Any]]) -> Change:
        def change(model: Any) -> Any:
            with context(model):
                adapter_outputs(model, probe_ids(model))
            return model

        return change

    @contextlib.contextmanager
    def halved(model: Any) -> Iterator[None]:
        from peft.helpers import rescale_adapter_scale

        with rescale_adapter_scale(model, 0.5):
            yield

    fault = "rescale-changes-output"
    return unchanged_by(
        setup,
        {
            (fault, "set_scale(1)"): on_layers(lambda layer: layer.set_scale(layer.active_adapters[0], 1.0)),
            (fault, "scale_layer(2) and unscale_layer(2)"): on_layers(
                lambda m: m.scale_layer(2.0), lambda m: m.unscale_layer(2.0)
            ),
            (fault, "scale_layer(2) and unscale_layer()"): on_layers(
                lambda m: m.scale_layer(2.0), lambda m: m.unscale_layer()
            ),
            (fault, "leaving rescale_adapter_scale()"): leaving(halved),
            ("disabling-changes-output", "leaving disable_adapter()"): leaving(
                lambda model: model.disable_adapter()
            ),
        },
    )


def adapter_combine(setup: Setup) -> Verdict:
    """A weighted sum of one trained adapter, with weight 1, gives that adapter's outputs."""
    config = peft_model(setup).active_peft_config
    if getattr(config, "init_lora_weights", None) not in PLAIN_STARTS or any(
        getattr(config, key, None) for key in NOT_COMBINED
    ):
        raise DoesNotApply("only plain LoRA adapters are combined")

    def combined(model: Any) -> Any:
        model.add_weighted_adapter([model.active_adapter], [1.0], "combined", combination_type="linear")
        model.set_adapter("combined")
        return model

    return unchanged_by(
        setup, {("combining-changes-output", "add_weighted_adapter() with weight 1"): combined}
    )
