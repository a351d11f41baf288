"""The pools that are compared. Each takes states and a mask or offsets, and pays for its work on those."""

import os
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from headcheck.impl import fast
from headcheck.impl.fast import masks, plain

OURS = ("fast", "trusting", "fallback")  # the default; Triton with check=False; plain torch
SENTENCE_TRANSFORMERS = "sentence-transformers"


def eager(h, mask):
    total = torch.where(mask.bool()[:, :, None], h, 0).sum(dim=1, dtype=torch.float32)
    return (total / mask.sum(dim=1, keepdim=True)).to(h.dtype)


def bmm(h, mask):
    return torch.bmm(mask.to(h.dtype)[:, None], h)[:, 0] / mask.sum(dim=1, keepdim=True)


def embedding_bag(h, mask):
    count = mask.sum(dim=1)
    return F.embedding_bag(mask.flatten().nonzero().flatten(), h.flatten(0, 1), count.cumsum(0) - count)


def index_add(h, offsets):
    count = offsets.diff().long()
    rows = torch.repeat_interleave(count, output_size=len(h))
    total = h.new_zeros(len(count), h.shape[1], dtype=torch.float32).index_add(0, rows, h.float())
    return (total / count[:, None]).to(h.dtype)


def segment_reduce(h, offsets):
    return torch.segment_reduce(h, "mean", offsets=offsets, unsafe=True)


def segment_reduce_padded(h, mask):
    return torch.segment_reduce(h[mask.bool()], "mean", lengths=mask.sum(dim=1), unsafe=True)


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
        reasons["compiled"] = "Triton is not installed"
    return reasons


def _ours(case, device):
    """No peer checks the mask. Ours does by default, and on a GPU that waits for the card."""
    if case.layout == "packed":
        pool, in_torch, checked = fast.pool_packed, plain.pool_packed, masks.offsets_beside
    else:
        pool, in_torch, checked = fast.pool, plain.pool, lambda h, mask, check: masks.as_bool(mask, check)
    found = {
        "fast": lambda h, rows: pool(h, rows, case.how),
        "fallback": lambda h, rows: in_torch(h, checked(h, rows, device == "cpu"), case.how),
    }
    if device == "cuda" or is_rehearsal(case):
        found["trusting"] = lambda h, rows: pool(h, rows, case.how, check=False, triton=True)
    return found


def is_rehearsal(case):
    return os.environ.get("TRITON_INTERPRET") == "1" and case.is_tiny


def contenders(case, device):
    """`eager` is the plain expression that is safe from NaN."""
    found = _ours(case, device)
    if case.layout == "packed":
        return found | {"eager": index_add, "segment_reduce": segment_reduce}
    if SENTENCE_TRANSFORMERS not in missing():
        found[SENTENCE_TRANSFORMERS] = sentence_transformers(case)
    if case.how != "mean":
        return found | {"gather": gather(case.how)}
    found |= {"eager": eager, "bmm": bmm, "embedding_bag": embedding_bag}
    found["segment_reduce"] = segment_reduce_padded
    if (device == "cuda" or is_rehearsal(case)) and find_spec("triton"):
        torch.compiler.reset()  # or the shapes use up the limit on recompiling, and run eagerly
        found["compiled"] = torch.compile(eager, dynamic=False, fullgraph=True)
    return found
