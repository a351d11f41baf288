"""Values as Python source that gives them back exactly, dtype included."""

import math
from typing import Any

import numpy as np
import torch


def _number(value: float | np.floating[Any]) -> str:
    if math.isnan(value):
        return "np.nan"
    if math.isinf(value):
        return "np.inf" if value > 0 else "-np.inf"
    return str(value)  # the shortest decimal that reads back in the value's own precision


def _elements(array: Any) -> str:
    if array.ndim:
        return f"[{', '.join(map(_elements, array))}]"
    return _number(array[()]) if array.dtype.kind == "f" else repr(array.item())


def literal(value: Any) -> str:
    """Source that needs only `np` and `torch`. What has no literal, such as a module, gets its `repr`."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
        return f"torch.tensor({_elements(plain.cpu().numpy())}, dtype={value.dtype})"
    if isinstance(value, np.ndarray):
        default = value.size and value.dtype in (np.float64, np.int64, np.bool_)
        return f"np.array({_elements(value)}{'' if default else f', dtype=np.{value.dtype}'})"
    if isinstance(value, np.generic):
        return f"np.{value.dtype}({_elements(value)})"
    if isinstance(value, float):
        return _number(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    return repr(value)
