"""Watch the forward passes, and read what each backward pass asks of them."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from headcheck.auditing.standalone.containing import Stop
from headcheck.auditing.standalone.watching.graphs import targets_of, terms_of
from headcheck.auditing.standalone.watching.hooks import WRAPPERS, Hooks, digest, is_within
from headcheck.auditing.standalone.watching.trace import Backward, Forward, numbers_in, tensors_of

READ_BATCHES = 16  # whose targets are read
MAX_FORWARDS = 20_000  # since the last backward pass


def random_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module, bool]]:
    """The layers that act otherwise in training, and whether weights that train are beside each."""
    for name, layer in module.named_modules():
        named = "Dropout" in type(layer).__name__
        rates = [rate for key, rate in vars(layer).items() if "dropout" in key or (named and key == "p")]
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            around = module.get_submodule(name.rpartition(".")[0]) if named else layer
            yield name or type(layer).__name__, layer, any(p.requires_grad for p in around.parameters())
        elif "BatchNorm" in type(layer).__name__:  # freezing these alone is common
            yield name, layer, not module.training


def settings_of(module: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """The rates and flags of its layers, but for their modes."""
    found = {(layer, name): value for layer in module.modules() for name, value in numbers_in(layer).items()}
    return {key: value for key, value in found.items() if type(value) is not int and key[1] != "training"}


class PassHooks(Hooks):
    """Notes each call of a module from outside any other, and each loss."""

    def __enter__(self) -> Self:
        self.depth, self.scale = 0, 1.0  # of modules' calls; a GradScaler's
        self.recent: list[Forward] = []  # since the last backward pass, as are the next two
        self.scores = collections.deque[Tensor](maxlen=6)
        self.embedded = collections.deque[tuple[Tensor, Tensor]](maxlen=12)
        self.settings: dict[nn.Module, dict[Any, Any]] = {}  # as each module's last call began
        hooks = nn.modules.module
        self.enter_context(hooks.register_module_forward_pre_hook(self.before_forward))
        after = hooks.register_module_forward_hook(self.after_forward, with_kwargs=True, always_call=True)
        self.callback(hooks._global_forward_hooks_with_kwargs.pop, after.id, None)
        self.enter_context(after)
        self.wrap(torch.autograd, "backward", self.backward)
        self.wrap(torch.amp.GradScaler, "scale", self.scaling)
        return self

    def is_seen(self, module: nn.Module) -> bool:
        """Wrappers are looked through, and what checkpointing computes again is no new call."""
        return "backward" not in self.inside and type(module).__name__ not in WRAPPERS

    def before_forward(self, module: nn.Module, args: Any) -> None:
        if not self.is_seen(module):
            return
        self.depth += 1
        # `generate` may have set a flag before its first call.
        if self.depth == 1 and not (module in self.settings and is_within("generate")):
            self.settings[module] = settings_of(module)

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if not self.is_seen(module):
            return
        self.depth -= 1
        if len(self.trace.backwards) < READ_BATCHES and torch.is_grad_enabled() and torch.is_tensor(output):
            # BART's table of positions is given the ids, and gives one row for all.
            given = getattr(args and args[0], "shape", None)
            if isinstance(module, nn.Embedding) and given == output.shape[:-1]:
                self.embedded.append((args[0], output))
            elif isinstance(module, nn.Linear) and output.requires_grad:
                self.scores.append(output)
        if not self.depth and output is not None and next(module.parameters(), None) is not None:
            self.note_forward(module, args, kwargs, tensors_of(getattr(output, "__dict__", None) or output))

    def note_forward(self, module: nn.Module, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        trace, layers, sweep = self.trace, list(random_layers(module)), self.trace.sweep
        has_graph = any(result.grad_fn for result in results)
        if sweep and sweep.evaluates and sweep.ended and has_graph:  # a loader that reads ahead ends early
            trace.sweep = next((one for one in trace.sweeps[::-1] if one.trains), sweep)
        elif sweep and trace.fresh_batch and not has_graph:
            sweep.evaluates = True
        seen = Forward(
            module,
            trace.sweep,
            trace.fresh_batch,
            len(trace.updates),
            module.training,
            [name for name, layer, _ in layers if layer.training],
            [name for name, layer, trains in layers if trains and not layer.training],
            digest(tensors_of([args, kwargs])[:1]),
            digest(results[:1]),
            results[0].shape if results else (),
            has_graph,
            is_within("generate"),
        )
        if seen.generating and torch.is_tensor(mask := kwargs.get("attention_mask")) and mask.ndim == 2:
            is_prompt = "use_cache" in kwargs and "encoder_outputs" not in kwargs
            seen.continues_padding = is_prompt and not mask[:, -1].all()
        for (layer, name), now in settings_of(module).items():
            was = self.settings[module].get((layer, name), getattr(type(layer), name, now))
            if was != now:
                seen.altered.append((layer, name, was))
        trace.follow(module.parameters())
        for result in [result for result in results if result.grad_fn]:
            result.register_hook(lambda gradient: setattr(seen, "learns", True))  # type: ignore[no-untyped-call]
            if len(trace.backwards) < READ_BATCHES and result.ndim > 1:
                self.scores.append(result)
        if seen.has_graph and len(trace.backwards) < READ_BATCHES and len(self.recent) < 64:
            seen.arguments = args, dict(kwargs)
        trace.fresh_batch = False
        trace.forwards.append(seen)
        self.recent.append(seen)
        if len(self.recent) > MAX_FORWARDS:
            raise Stop(f"after {MAX_FORWARDS:,} forward passes with no backward pass")

    def scaling(self, plain: Any, scaler: Any, outputs: Any) -> Any:
        scaled = plain(scaler, outputs)
        self.scale = scaler.get_scale()
        return scaled

    def backward(self, plain: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        trace, loss, targets = self.trace, tensors_of(tensors)[0], None
        with contextlib.suppress(RuntimeError):  # a graph that can be walked only once
            targets = targets_of(loss.sum(), list(self.scores)[::-1], list(self.embedded))
        if targets and targets.is_first:
            for mask in [one.arguments[1].get("attention_mask") for one in self.recent if one.arguments]:
                if torch.is_tensor(mask) and mask.shape == targets.ids.shape:
                    targets.mask = mask.bool()
        value, terms = float(loss.detach().sum()) / self.scale, list(terms_of(loss.grad_fn))
        trace.backwards.append(Backward(value, self.scale, trace.sweep, self.recent, terms, targets))
        self.recent, self.scale = [], 1.0
        self.scores.clear()
        self.embedded.clear()
        if trace.sweep:
            trace.sweep.trains = True
        plain(tensors, *args, **kwargs)
