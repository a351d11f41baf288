"""Watch what is saved and loaded."""

import functools
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from headcheck.auditing.standalone.preserving import checksum, is_plain_leaf
from headcheck.auditing.standalone.watching.hooks import Hooks, is_within
from headcheck.auditing.standalone.watching.trace import Save, tensors_of
from headcheck.support.imports import after_import


def state_in(value: Any) -> dict[str, Tensor]:
    """The tensors of a checkpoint, by their innermost keys."""
    if isinstance(value, nn.Module):
        return dict(value.named_parameters())
    parts = enumerate(value) if isinstance(value, list | tuple) else ()
    found: dict[str, Tensor] = {}
    for key, part in value.items() if isinstance(value, Mapping) else parts:
        inner = {str(key): part} if isinstance(part, Tensor) else state_in(part)
        found |= {f"{key} {name}" if name in found else name: tensor for name, tensor in inner.items()}
    return found


class SaveHooks(Hooks):
    """Notes each file of tensors, and what becomes of each state_dict."""

    def __enter__(self) -> Self:
        self.snapshots: dict[int, tuple[Tensor, int, int]] = {}  # a state_dict's tensor, checksum and time
        self.wrap(nn.Module, "state_dict", self.snapshot)
        self.wrap(nn.Module, "load_state_dict", self.loading)
        self.wrap(torch, "save", self.saving)
        wrap_writer = functools.partial(self.wrap, name="serialize_file", wrapper=self.writing)
        self.callback(after_import("safetensors.torch", wrap_writer))
        return self

    def snapshot(self, plain: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = plain(module, *args, **kwargs)
        for tensor in filter(is_plain_leaf, tensors_of(state)[-4:]):
            self.snapshots[id(tensor)] = tensor, checksum(tensor), len(self.trace.updates)
        return state

    def note_use(self, state: dict[str, Tensor], use: str) -> None:
        now = len(self.trace.updates)
        for tensor, was, then in filter(None, map(self.snapshots.get, map(id, state.values()))):
            if then < now and checksum(tensor) != was:
                self.trace.moved_snapshots.append(f"taken after {then} updates is {use} after {now}")

    def loading(self, plain: Any, module: nn.Module, state: Any, *args: Any, **kwargs: Any) -> Any:
        self.note_use(state_in(state), "loaded")
        result = plain(module, state, *args, **kwargs)
        for name, key in itertools.product(result.missing_keys[:50], result.unexpected_keys):
            if "." in name and "." in key and (key.endswith(f".{name}") or name.endswith(f".{key}")):
                self.trace.misnamed.append((name, key))
        return result

    def note_save(self, state: dict[str, Tensor], file: Any) -> None:
        sums = {key: checksum(t) for key, t in state.items() if is_plain_leaf(t.detach())}
        weights = {key: checksum(p) for key, p in self.trace.weights.items()}
        folder = Path(file).absolute().parent if is_within("save_pretrained") else None
        self.trace.saves.append(Save(sums, weights, folder))
        if (sweep := self.trace.sweep) and sweep.ended:
            sweep.saved.append(Path(folder or str(getattr(file, "name", file))).name)

    def saving(self, plain: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        plain(obj, f, *args, **kwargs)
        self.note_use(state := state_in(obj), "saved")
        self.note_save(state, f)

    def writing(self, plain: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        plain(tensors, filename, *args, **kwargs)
        self.note_save(sys.modules["safetensors.torch"].load_file(filename) if tensors else {}, filename)
