"""Working out how a model takes its arguments from what its parameters are called."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from headcheck.auditing.portable.calling import Call, Function

_USUAL = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids", "labels": "labels"}
_ROLES = {
    "types": r"(token_)?types?(_ids)?|segments?(_ids)?",
    "mask": r"((attention|attn|att|input|pad|padding|src)_)?masks?|am|m",
    "labels": r"labels?|targets?|y|tags",
    "texts": r"texts?|sentences?|docs|documents|queries|strings",
    "ids": r"((input|token|src)_)?ids|idx|tokens|x|src|input",
}
CHOSEN, REJECTED = "chosen|preferred|winner|better|pos|_w$", "rejected|loser|worse|neg|_l$"


def is_a(value: object, package: str, name: str = "") -> bool:
    """`isinstance` without importing the package."""
    classes = type(value).__mro__
    return any(c.__module__.partition(".")[0] == package and name in ("", c.__name__) for c in classes)


def parameters(target: Any) -> list[inspect.Parameter]:
    target = target.function if isinstance(target, Function) else target
    try:
        return list(inspect.signature(getattr(target, "forward", target)).parameters.values())
    except (TypeError, ValueError):
        return []


def required(target: Any) -> list[str]:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p.name for p in parameters(target) if p.default is p.empty and p.kind not in variadic]


def takes_rewards(target: Any) -> bool:
    """Whether this looks like `loss(r_chosen, r_rejected)`."""
    names = required(target)
    both = all(any(re.search(words, name) for name in names) for words in (CHOSEN, REJECTED))
    return len(names) == 2 and both and not any(re.search("ids|batch|input|text", name) for name in names)


def takes_states(target: Any) -> bool:
    """Whether this looks like `pool(h, mask)`."""
    names = required(target)
    return len(names) == 2 and bool(re.fullmatch(r"h|hs|.*hidden.*|.*states?|.*embeddings|embs?", names[0]))


def roles(target: Any) -> dict[str, str]:
    """Which parameter takes the ids, the mask and so on."""
    found: dict[str, str] = {}
    given = parameters(target)
    for parameter in given:
        side = "rejected_" if re.search("rejected", parameter.name) else ""
        bare = re.sub("_?(chosen|rejected)_?", "", parameter.name) or "ids"
        role = next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, bare)), None)
        if role and parameter.kind is not parameter.VAR_KEYWORD:
            found.setdefault(side + role, parameter.name)
    unnamed = [name for name in required(target) if name not in found.values()]
    if "texts" not in found:
        found |= dict(zip([role for role in ("ids", "mask") if role not in found], unnamed, strict=False))
    return found


def candidates(model: nn.Module, device: str) -> Iterator[Call]:
    """The ways in which the model might be called, the likeliest first."""

    def call(style: str, names: dict[str, str], mask_dtype: str = "int64", **more: str) -> Call:
        needed = [role for role, name in names.items() if name in required(model)]
        return {
            "style": style,
            "names": names,
            "required": needed,
            "mask_dtype": mask_dtype,
            "device": device,
        } | more

    features = {role: name for role, name in _USUAL.items() if role != "labels"}
    if is_a(model, "sentence_transformers") and hasattr(
        model, "encode" if not hasattr(model, "predict") else "predict"
    ):
        yield call("dict", features)
        yield call("positional", {"texts": "texts"}, method="encode")
        return
    names = roles(model)
    if "texts" in names and "ids" not in names:
        yield call("keywords", {"texts": names["texts"]})
        return
    if any(p.kind is p.VAR_KEYWORD for p in parameters(model)):
        yield call("keywords", _USUAL | names)
        yield call("keywords", {role: _USUAL[role] for role in ("ids", "mask")} | names)
    if len(required(model)) == 1 and re.fullmatch("batch|features|inputs|enc.*|data", required(model)[0]):
        yield call("dict", _USUAL)
    for mask_dtype in ("int64", "bool", "float32"):
        if "ids" in names:
            yield call("keywords", names, mask_dtype)
    if "ids" not in names or any(p.kind is p.POSITIONAL_ONLY for p in parameters(model)):
        yield call("positional", {"ids": "ids", "mask": "mask"})
    if len(required(model)) == 1:
        yield call("dict", _USUAL)
        yield call("positional", {"texts": "texts"})
