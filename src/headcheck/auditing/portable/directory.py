"""A classifier directory in plain PyTorch, for scripts that must run where the reference is not installed."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn


class StoredClassifier(nn.Module):
    """BERT or GPT-2 under a linear head, with the stored names for its layers."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        config = json.loads(Path(folder, "config.json").read_bytes())
        self.sizes, self.pool = config["tl_backbone"], config["tl_head"]["pool"]
        self.causal = config["tl_arch"] == "gpt"
        weights = load_file(Path(folder, "model.safetensors"))
        for name in [key.removesuffix(".weight") for key in weights if key.endswith(".weight")]:
            shape, parent = weights[f"{name}.weight"].shape, self.get_submodule("")
            *path, last = name.split(".")
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            if last.endswith("norm"):
                parent.add_module(last, nn.LayerNorm(shape[0], 1e-5 if self.causal else 1e-12))
            else:
                parent.add_module(
                    last, nn.Embedding(*shape[:2]) if "emb" in last else nn.Linear(*shape[::-1])
                )
        self.load_state_dict(weights)

    def attend(self, attn: Any, x: Tensor, visible: Tensor) -> Any:
        """Multi-head attention over the positions that are `visible`."""
        heads = (self.sizes["n_heads"], -1)
        q, k, v = (p(x).unflatten(2, heads).transpose(1, 2) for p in (attn.q_proj, attn.k_proj, attn.v_proj))
        return attn.out_proj(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))

    def forward(self, ids: Tensor, attn_mask: Tensor, token_type_ids: Any = None, labels: Any = None) -> Any:
        net: Any = self.backbone
        mask, length = attn_mask.bool(), ids.shape[1]
        x = net.tok_emb(ids) + net.pos_emb.weight[:length]
        if not self.causal:
            x = net.emb_norm(x + net.type_emb(ids * 0 if token_type_ids is None else token_type_ids))
        elif (~mask[:, :-1] & mask[:, 1:]).any():
            raise ValueError("a decoder cannot see the mask: pad on the right")
        for layer in (net.layers.get_submodule(str(i)) for i in range(self.sizes["n_layers"])):
            if self.causal:
                x = x + self.attend(layer.attn, layer.attn_norm(x), mask.new_ones(length, length).tril())
                x = x + layer.ff_out(F.gelu(layer.ff_in(layer.ff_norm(x)), approximate="tanh"))
            else:
                x = layer.attn_norm(x + self.attend(layer.attn, x, mask[:, None, None, :]))
                x = layer.ff_norm(x + layer.ff_out(F.gelu(layer.ff_in(x))))
        h = net.final_norm(x) if self.causal else x
        read = {"cls": slice(1), "mean": slice(None), "last": slice(-1, None)}[self.pool]
        pooled_rows = [row[real][read].float().mean(dim=0) for row, real in zip(h, mask, strict=True)]
        logits = self.get_submodule("classifier")(torch.stack(pooled_rows).to(h.dtype))
        return logits, None if labels is None else F.cross_entropy(logits, labels)


def load_directory(folder: str, dtype: str | None, device: str) -> Any:
    """Load a classifier directory without the reference."""
    return StoredClassifier(folder).to(device, getattr(torch, dtype or "float32"))
