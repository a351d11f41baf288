"""The pools that are compared. Each is `(h, mask) -> pooled`, and pays for its own work on the mask."""

import os
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from headcheck.impl import fast

OURS = ("fast", "triton")
SENTENCE_TRANSFORMERS = "sentence-transformers"


def eager(h, mask):
    total = torch.where(mask.bool()[:, :, None], h, 0).sum(dim=1, dtype=torch.float32)
    return (total / mask.sum(dim=1, keepdim=True)).to(h.dtype)


def bmm(h, mask):
    return torch.bmm(mask.to(h.dtype)[:, None], h)[:, 0] / mask.sum(dim=1, keepdim=True)


def embedding_bag(h, mask):
    count = mask.sum(dim=1)
    return F.embedding_bag(mask.flatten().nonzero().flatten(), h.flatten(0, 1), count.cumsum(0) - count)


def gather(how):
    def pool(h, mask):
        position = (mask if how == "cls" else mask.cumsum(dim=1)).argmax(dim=1)
        return h[torch.arange(len(h), device=h.device), position]

    return pool


def sentence_transformers(case):
    from sentence_transformers.sentence_transformer.modules import Pooling

    module = Pooling(case.width, {"last": "lasttoken"}.get(case.how, case.how))
    return lambda h, mask: module({"token_embeddings": h, "attention_mask": mask})["sentence_embedding"]


@cache
def missing():
    """Why a peer cannot run here, by its name."""
    reasons = {}
    try:
        import sentence_transformers.sentence_transformer.modules  # noqa: F401
    except ImportError as error:
        reasons[SENTENCE_TRANSFORMERS] = str(error)
    if torch.cuda.is_available() and not find_spec("triton"):
        reasons["triton and compiled"] = "Triton is not installed"
    return reasons


def contenders(case, device):
    # No peer checks the mask. On the CPU ours does all the same; on a GPU that would wait for the device.
    check = device == "cpu"
    found = {"fast": lambda h, mask: fast.pool(h, mask, case.how, check=check)}
    if SENTENCE_TRANSFORMERS not in missing():
        found[SENTENCE_TRANSFORMERS] = sentence_transformers(case)
    if case.how != "mean":
        return found | {"gather": gather(case.how)}
    found |= {"eager": eager, "bmm": bmm, "embedding_bag": embedding_bag}
    rehearsal = os.environ.get("TRITON_INTERPRET") == "1" and case.is_tiny
    if (device == "cuda" or rehearsal) and find_spec("triton"):
        found["triton"] = lambda h, mask: fast.pool(h, mask, "mean", check=False, triton=True)
        torch.compiler.reset()  # or the shapes use up the limit on recompiling, and run eagerly
        found["compiled"] = torch.compile(eager, dynamic=False, fullgraph=True)
    return found
