"""Running any model on a batch of lists, and comparing what comes out."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from headcheck.auditing.portable.patches import without_dropout

Call = dict[str, Any]  # how a model takes its arguments
Batch = dict[str, Any]  # lists under "ids", "mask", and perhaps "types", "labels" and "texts"
Pair = tuple[Any, Any]  # what a measurement got, and what it expected

OUTPUTS = ("logits", "scores", "score", "rewards", "reward", "sentence_embedding", "embeddings", "embedding")
STATES = ("last_hidden_state", "token_embeddings")


class Function(nn.Module):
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

    def train(self, mode: bool = True) -> "Function":
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def forward(model: Any, call: Call, batch: Batch) -> tuple[Any, Any]:
    """The model's output, and its loss if it gives one."""
    given: dict[str, Any] = {}
    for role, name in call["names"].items():
        value = batch.get(role, batch.get(role.removeprefix("rejected_")))
        if value is None and role == "types" and role in call["required"]:
            value = [[0] * len(row) for row in batch["ids"]]
        if value is not None and role != "texts":
            value = torch.tensor(value, device=call["device"])
            value = value.to(getattr(torch, call["mask_dtype"])) if role.endswith("mask") else value
        if value is not None or role in call["required"]:
            given[name] = value
    target = getattr(model, call["method"]) if "method" in call else model
    with contextlib.ExitStack() as stack:
        if call.get("without_dropout"):
            stack.enter_context(without_dropout())
        if call["style"] == "positional":
            result = target(*given.values())
        else:
            result = target(given) if call["style"] == "dict" else target(**given)
    return unpack(result, call.get("output"))


def unpack(result: Any, key: str | None = None) -> tuple[Any, Any]:
    """The output and the loss, from a tensor, an array, a tuple, a dict or an object."""
    if isinstance(result, list) and result and not isinstance(result[0], Tensor):
        result = torch.tensor(result)
    if hasattr(result, "__array__"):
        return torch.as_tensor(result), None
    if isinstance(result, tuple | list) and not hasattr(result, "_asdict"):
        tensors = [item for item in result if isinstance(item, Tensor)]
        if len(tensors) == 1:
            return tensors[0], None
        return next((t for t in tensors if t.ndim), None), next((t for t in tensors if not t.ndim), None)
    fields = result._asdict() if hasattr(result, "_asdict") else result
    fields = fields if isinstance(fields, Mapping) else getattr(result, "__dict__", {})
    names = [key, *OUTPUTS, *STATES, *(name for name in fields if name != "loss")]
    return next((fields[n] for n in names if isinstance(fields.get(n), Tensor)), None), fields.get("loss")


def outputs(model: Any, call: Call, batch: Batch) -> list[Tensor]:
    """Each row's output as a flat float64 tensor; of an output for each token, the real tokens' alone."""
    with torch.no_grad():
        out = forward(model, call, batch)[0].cpu().double()
    mask = torch.tensor(batch["mask"]).bool()
    if not call.get("per_token"):
        return list(out.reshape(len(mask), -1))
    out = out[None] if len(mask) == 1 and len(out) != 1 else out
    return [row[-len(real) :][real].flatten() for row, real in zip(out, mask, strict=True)]


def alone(batch: Batch, row: int) -> Batch:
    """One row of a batch, without its padding."""
    single = {}
    for role, rows in batch.items():
        mask = batch["rejected_mask" if role.startswith("rejected_") else "mask"][row]
        value = rows[row]
        if role.endswith(("ids", "mask", "types")) or (role == "labels" and batch_has_tags(batch)):
            value = [item for item, real in zip(value, mask, strict=True) if real]
        single[role] = [value]
    return single


def batch_has_tags(batch: Batch) -> bool:
    """Whether the labels are one class for each token."""
    return isinstance(batch["labels"][0], list) and isinstance(batch["labels"][0][0], int)


def gap(got: Any, expected: Any) -> float:
    """The largest difference; infinite for a NaN or another shape. Lists of names differ by a count."""
    if isinstance(got, list):
        return float(len(set(got) ^ set(expected)))
    got, expected = torch.as_tensor(got).cpu().double(), torch.as_tensor(expected).cpu().double()
    if got.shape != expected.shape:
        return math.inf
    error = float((got - expected).abs().max()) if got.numel() else 0.0
    return math.inf if math.isnan(error) else error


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
def changing(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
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

    handle = module.register_forward_hook(hook)
    try:
        yield
    finally:
        handle.remove()
