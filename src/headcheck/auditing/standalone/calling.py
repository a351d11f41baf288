"""Run any model on a batch of lists."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

# How a model is called. "forward" and "loss" are Python expressions in `model` and the names of `inputs`;
# "output" names the tensor that is measured, and "token_axis" says where it has its positions, if anywhere.
Call = dict[str, Any]
Batch = dict[str, Any]  # lists under "ids" and "mask", and perhaps "types", "texts" and labels
Pair = tuple[Any, Any]  # what a measurement got, and what it expected
STATES = ("last_hidden_state", "token_embeddings")
INTERNALS = ("hidden_states", "attentions", "past_key_values", "router_logits", "mems", "cache_params")
MAX_COLUMNS = 2048


def is_a(value: object, package: str, name: str = "") -> bool:
    """`isinstance`, without importing the package."""
    classes = type(value).__mro__
    return any(c.__module__.partition(".")[0] == package and name in ("", c.__name__) for c in classes)


def is_stock(model: object) -> bool:
    """Whether the model's own class is a library's, so that its conventions are known."""
    return type(model).__module__.partition(".")[0] in ("transformers", "peft", "sentence_transformers")


def part_of(model: Any, package: str, name: str) -> Any:
    """The outermost module in a model that is of this class, or None."""
    parts = model.modules() if model is not None else ()
    return next((part for part in parts if is_a(part, package, name)), None)


def head_model(model: Any) -> Any:
    """The outermost transformers model in a module, or None."""
    return part_of(model, "transformers", "PreTrainedModel")


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two sequences begin with in common."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class FunctionModule(nn.Module):
    """A function, with the modules that it uses as children. They stay in the mode that it left them in."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        inner = inspect.unwrap(getattr(function, "func", function))
        near = {"owner": getattr(inner, "__self__", None), **getattr(function, "keywords", {})}
        near |= {f"argument{i}": value for i, value in enumerate(getattr(function, "args", ()))}
        near |= getattr(inner, "__dict__", {})
        if inspect.isfunction(inner):
            scope = inspect.getclosurevars(inner)
            near |= {**scope.globals, **scope.nonlocals}
        self.uses = nn.ModuleList(near[name] for name in sorted(near) if isinstance(near[name], nn.Module))

    def train(self, mode: bool = True) -> "FunctionModule":
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Fields(dict):  # type: ignore[type-arg]
    """A batch whose entries are attributes too, as a tokenizer's is."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, *_: Any, **__: Any) -> "Fields":
        return self


def inputs(call: Call, batch: Batch) -> dict[str, Any]:
    """The names that a call's expression may use."""
    lists = {"decoder_ids": [call.get("decoder_ids", [0])] * len(batch["ids"]), **batch}
    given = {k: torch.tensor(v, device=call["device"]) for k, v in lists.items() if k != "texts" and v}
    given.setdefault("types", torch.zeros_like(given["ids"]))
    for role in ("ids", "mask", "types"):
        given.setdefault(f"rejected_{role}", given[role].clone())
    derived = {"pads": given["mask"] == 0, "lengths": given["mask"].sum(1).cpu()}
    absent = {"labels": given.get("targets"), "starts": None, "ends": None}
    return absent | given | derived | {"texts": list(batch.get("texts", []))}


def without_dropout() -> contextlib.AbstractContextManager[Any]:
    """Turn off dropout that `eval()` does not reach."""
    return mock.patch("torch.nn.functional.dropout", lambda x, *_, **__: x)


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    """Run torch's transformer layers as in training. Their fast path zeroes the padding, hiding leaks."""
    was = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was)


def result_of(model: Any, call: Call, batch: Batch, which: str = "forward") -> Any:
    """What the model returns for the expression `call[which]`."""
    names = {"model": model, "torch": torch, "Fields": Fields, **inputs(call, batch)}
    with without_fast_path(), without_dropout() if call.get("without_dropout") else contextlib.nullcontext():
        return eval(call[which], names)


def parts_of(result: Any) -> Mapping[Any, Any]:
    """The entries of a dict, a named tuple or an object."""
    fields = result._asdict() if hasattr(result, "_asdict") else result
    return fields if isinstance(fields, Mapping) else getattr(result, "__dict__", {})


def tensors_in(result: Any, name: str = "") -> dict[str, Tensor]:
    """Every floating-point output by name, without the loss. A tuple's are numbered, passing over scalars."""
    if isinstance(result, list) and result and isinstance(result[0], float | list):
        with contextlib.suppress(TypeError, ValueError):
            result = torch.tensor(result)
    if hasattr(result, "__array__"):
        if getattr(result.dtype, "kind", "f") != "f":
            return {}
        tensor = torch.as_tensor(result).to_dense()
        return {name or "output": tensor} if tensor.is_floating_point() else {}
    if isinstance(result, tuple | list) and not hasattr(result, "_asdict"):
        items = [item for item in result if item is not None]
        parts: Mapping[Any, Any] = dict(enumerate([i for i in items if getattr(i, "ndim", 1)] or items[:1]))
    else:
        parts = parts_of(result) if not name or isinstance(result, Mapping | tuple) else {}
    found: dict[str, Tensor] = {}
    for key, part in parts.items():
        if key != "loss" and (isinstance(part, Tensor) or not str(key).endswith(INTERNALS)):
            found |= tensors_in(part, f"{name}.{key}" if name else str(key))
    return found


def loss_in(result: Any) -> Any:
    """The entry named loss, or else the first scalar; None if there is neither."""
    if isinstance(loss := parts_of(result).get("loss"), Tensor):
        return loss
    items = result if isinstance(result, tuple | list) else [result]
    return next((item for item in items if isinstance(item, Tensor) and not item.ndim), None)


def batch_first(out: Tensor, call: Call, rows: int) -> Tensor:
    """An output for each token as `[B, T, ...]`, wherever the model put those axes."""
    if (axis := call.get("token_axis")) == "flat":
        return out.reshape(rows, -1, *out.shape[1:])
    return out if axis in (None, 1) else out.movedim(axis, 1)


def output_of(model: Any, call: Call, batch: Batch) -> Tensor:
    """The output that `call` names."""
    return batch_first(tensors_in(result_of(model, call, batch))[call["output"]], call, len(batch["ids"]))


def real_parts(out: Tensor, call: Call, batch: Batch) -> list[Tensor]:
    """Each row's output as a flat float64 tensor; of an output for each token, the real tokens' alone."""
    if out.ndim == 3 and out.shape[2] > 2 * MAX_COLUMNS:  # of a whole vocabulary, a sample and the mean
        mean = out.mean(2, keepdim=True, dtype=torch.float32)
        out = torch.cat([out[:, :, :: out.shape[2] // MAX_COLUMNS], mean], 2)
    out, mask = out.cpu().double(), torch.tensor(batch["mask"]).bool()
    if call.get("token_axis") is None:
        return list(out.reshape(len(mask), -1))
    out = out[None] if len(mask) == 1 and len(out) != 1 else out
    # Virtual tokens make a row longer than its mask, and unpacking an RNN's output makes it shorter.
    return [row[-len(real) :][real[: len(row)]].flatten() for row, real in zip(out, mask, strict=True)]


def outputs(model: Any, call: Call, batch: Batch) -> list[Tensor]:
    """Run the model without gradients, and give `real_parts` of its output."""
    with torch.no_grad():
        return real_parts(output_of(model, call, batch), call, batch)


def all_outputs(model: Any, call: Call, batch: Batch) -> Tensor:
    """The rows' `outputs`, one after another."""
    return torch.cat(outputs(model, call, batch))


def alone(batch: Batch, row: int) -> Batch:
    """One row of a batch, without its padding."""
    single = {}
    for role, rows in batch.items():
        mask = batch["rejected_mask" if role.startswith("rejected_") else "mask"][row]
        value = rows[row]
        if role.endswith(("ids", "mask", "types")) or (role == "labels" and are_tags(value)):
            value = [item for item, real in zip(value, mask, strict=True) if real]
        single[role] = [value]
    return single


def are_tags(labels: Any) -> bool:
    """Whether a row's labels are one class for each token."""
    return isinstance(labels, list) and isinstance(labels[0], int)


@contextlib.contextmanager
def cast(model: nn.Module, dtype: Any, device: Any = None, keep: bool = True) -> Iterator[None]:
    """The model in another dtype for a while. Without `keep` it is cast back, which suits only a widening."""
    old: list[tuple[Tensor, Any]] = []
    try:
        for tensor in [*model.parameters(), *model.buffers()]:
            old.append((tensor, tensor.data if keep else tensor.dtype))
            tensor.data = tensor.data.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
        yield
    finally:
        for tensor, was in old:
            tensor.data = was if keep else tensor.data.to(was)


def hidden(output: Any) -> Any:
    """The hidden states in a module's output, if it has any."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in STATES if key in output), None)
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) and output.is_floating_point() else None


@contextlib.contextmanager
def layers_run() -> Iterator[list[tuple[nn.Module, Any, Any]]]:
    """A list that gets each layer with weights of its own as it ends, with its inputs and its output."""
    seen = []

    def note(layer: nn.Module, args: Any, output: Any) -> None:
        if list(layer.parameters(recurse=False)):
            seen.append((layer, args, output.clone() if isinstance(output, Tensor) else output))

    with nn.modules.module.register_module_forward_hook(note):
        yield seen


def changing(module: nn.Module, change: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Pass the hidden states that `module` gives through `change`."""

    def hook(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        if (h := hidden(output)) is None:
            return output
        new = change(h).to(h)
        if isinstance(output, Tensor):
            return new
        if isinstance(output, tuple | list):
            return output._make([new, *output[1:]]) if hasattr(output, "_make") else (new, *output[1:])
        output[next(key for key in STATES if key in output)] = new
        return output

    return module.register_forward_hook(hook)
