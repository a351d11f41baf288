"""GPT-2's published weights, under transformers' names, as a `GPT`."""

import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from headcheck.impl import files
from headcheck.impl.gpt import GPT, GPTConfig

# The weights do not say how many heads there are. These are the four published widths.
HEADS = {768: 12, 1024: 16, 1280: 20, 1600: 25}
OUTER = {"wte.weight": "tok_emb.weight", "wpe.weight": "pos_emb.weight"} | {
    f"ln_f.{kind}": f"final_norm.{kind}" for kind in ("weight", "bias")
}
BLOCK = {
    "ln_1": ["attn_norm"],
    "attn.c_attn": ["attn.q_proj", "attn.k_proj", "attn.v_proj"],
    "attn.c_proj": ["attn.out_proj"],
    "ln_2": ["ff_norm"],
    "mlp.c_fc": ["ff_in"],
    "mlp.c_proj": ["ff_out"],
}
CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # a constant that older files store


def _weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the prefix and the stored masks."""
    found = {name.removeprefix("transformer."): tensor for name, tensor in state.items()}
    if len(found) != len(state):
        raise ValueError('some tensors are there twice, with and without "transformer."')
    found = {name: tensor for name, tensor in found.items() if not CAUSAL_MASK.fullmatch(name)}
    for name, tensor in found.items():
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim):
            raise ValueError(f"{name} must be a vector or matrix of floats, as a tensor")
    return found


def _our_names(n_layers: int) -> dict[str, list[str]]:
    """For each of GPT-2's tensors, those of ours that it holds side by side."""
    return {theirs: [ours] for theirs, ours in OUTER.items()} | {
        f"h.{i}.{theirs}.{kind}": [f"layers.{i}.{part}.{kind}" for part in parts]
        for i in range(n_layers)
        for theirs, parts in BLOCK.items()
        for kind in ("weight", "bias")
    }


def _convert(state: Mapping[str, Tensor], n_heads: int | None) -> GPT:
    found = _weights(state)
    output = found.pop("lm_head.weight", None)
    n_layers = len({name.split(".")[1] for name in found if name.startswith("h.")}) or 1
    names = _our_names(n_layers)
    for fault, wrong in (("missing", names.keys() - found), ("unexpected", found.keys() - names)):
        if wrong:
            raise ValueError(f"not GPT-2's tensors: {len(wrong)} {fault}, such as {min(wrong)}")
    if output is not None and not torch.equal(output, found["wte.weight"]):
        raise ValueError("lm_head.weight differs from wte.weight, and a GPT ties the two")

    d_model = found["wte.weight"].shape[-1]
    if n_heads is None and d_model not in HEADS:
        raise ValueError(f"no published GPT-2 has width {d_model}: give n_heads, the config's n_head")
    config = GPTConfig(
        vocab=len(found["wte.weight"]),
        n_ctx=len(found["wpe.weight"]),
        d_model=d_model,
        n_heads=HEADS[d_model] if n_heads is None else n_heads,
        n_layers=n_layers,
        d_ff=len(found["h.0.mlp.c_fc.bias"]),
    )
    with torch.device("meta"):  # shapes alone, since every weight is about to be replaced
        model = GPT(config)

    ours, dtype = model.state_dict(), torch.promote_types(found["wte.weight"].dtype, torch.float32)
    for name, parts in names.items():
        in_block = name.startswith("h.")  # where GPT-2 keeps a matrix as [in, out]
        rows, *columns = ours[parts[0]].shape
        shape = [*columns, rows * len(parts)] if in_block else [rows, *columns]
        if list(found[name].shape) != shape:
            raise ValueError(f"{name} must have shape {shape}, not {list(found[name].shape)}")
        whole = found[name].t() if in_block else found[name]
        for i, piece in enumerate(torch.split(whole, rows)):
            ours[parts[i]] = piece.to(dtype, copy=True).contiguous()
    model.load_state_dict(ours, assign=True)
    return model


def load_gpt2(source: Mapping[str, Tensor] | str | Path, n_heads: int | None = None) -> GPT:
    """A trainable `GPT` with its own copy of the weights, from a state dict or a safetensors file.

    The sizes follow from the shapes; `n_heads` is needed only for a width that was never published. The model
    is float32, or float64 if the weights are. Refuses a missing, unexpected or misshapen tensor, and an
    output matrix that is not the token embedding.
    """
    if isinstance(source, Mapping):
        return _convert(source, n_heads)
    path = Path(source)
    with files.blaming(path, OSError):
        files.check_file(path, files.MAX_WEIGHTS_BYTES)
        try:
            state = safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise ValueError(f"cut short, or not a safetensors file: {error}") from error
        return _convert(state, n_heads)
