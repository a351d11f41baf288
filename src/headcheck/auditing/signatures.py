"""Read what a function's parameters, or a batch's keys, are for from their names."""

import enum
import inspect
import re
from dataclasses import dataclass
from typing import Any

from headcheck.auditing.portable.calling import Function


class Role(enum.Enum):
    """What an argument holds. Each value is the pattern of its names, and the first to match decides."""

    TYPES = r"(token_)?types?(_ids)?|segments?(_ids)?|seg_ids"
    DECODER = r"decoder_(input_)?ids|(tgt|trg)(_ids|_in|_input|_tokens)?"
    STARTS = r"starts?(_(positions?|pos|idx|index|labels?))?|answer_starts?"
    ENDS = r"ends?(_(positions?|pos|idx|index|labels?))?|answer_ends?"
    OTHER = r"(decoder|tgt|trg|memory|encoder|head|cross_attn|global|causal|loss|labels?|special|perm)_.*mask"
    PADS = r".*key_padding_mask|is_pad(ding)?|pads"  # true at a pad, as in torch
    REAL = r"(attention|attn|att|input|valid|real|keep)_masks?|am|valid"  # true at a real token
    PADDING = r"(\w+_)?(pad|padding)_?masks?|padding"  # used in both senses
    MASK = r"(\w+_)?masks?|m"  # more often true at a real token
    LENGTHS = r"(\w+_)?(?<!max_)(lengths?|lens?)|seqlens"
    OFFSETS = r"offsets"
    LABELS = r"(\w+_)?(labels?|targets?|tags)|(label|tag|target)_ids|ys?|gold"
    TEXTS = r"texts?|sentences?|docs|documents|queries|strings"
    IDS = r"((input|token|src|word|text)_)?ids|idx|(\w+_)?tokens|xs?|src|input|words|seqs?|sequences?"


PADDING_ROLES = (Role.PADS, Role.REAL, Role.PADDING, Role.MASK)
LABEL_ROLES = (Role.LABELS, Role.STARTS, Role.ENDS)
CHOSEN = "chosen|preferred|winner|better|win|good|pos|_w$|_w_"
REJECTED = "rejected|dispreferred|loser|worse|lose|bad|neg|_l$|_l_"


@dataclass(frozen=True)
class Slot:
    """A parameter of a function, or a key of a batch."""

    name: str
    required: bool = True
    positional: bool = False

    @property
    def rejected(self) -> bool:
        """Whether it is for the rejected rows of a batch of pairs."""
        return "rejected" in self.name

    @property
    def role(self) -> Role | None:
        """The role that the name states, if any."""
        bare = re.sub("_?(chosen|rejected)_?", "", self.name.lower()) or "ids"
        return next((role for role in Role if re.fullmatch(role.value, bare)), None)


def is_a(value: object, package: str, name: str = "") -> bool:
    """`isinstance`, without importing the package."""
    classes = type(value).__mro__
    return any(c.__module__.partition(".")[0] == package and name in ("", c.__name__) for c in classes)


def is_stock(model: object) -> bool:
    """Whether the model's own class is a library's, so that its conventions are known."""
    return type(model).__module__.partition(".")[0] in ("transformers", "peft", "sentence_transformers")


def parameters(target: Any) -> list[inspect.Parameter]:
    """The parameters of a function or of a module's `forward`; none if they cannot be read."""
    target = target.function if isinstance(target, Function) else target
    try:
        return list(inspect.signature(getattr(target, "forward", target)).parameters.values())
    except (TypeError, ValueError):
        return []


def required(target: Any) -> list[str]:
    """The names of the parameters that have no default."""
    return [slot.name for slot in slots(target) if slot.required]


def slots(target: Any) -> list[Slot]:
    """The parameters that might take a tensor: those with no default, or with None."""
    return [
        Slot(p.name, p.default is p.empty, p.kind is p.POSITIONAL_ONLY)
        for p in parameters(target)
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and (p.default is p.empty or p.default is None)
    ]


def pair_role(name: str) -> str | None:
    """Which value of a preference loss a parameter takes, as in "chosen" or "reference_rejected"."""
    name = name.lower()
    if name in ("margin", "margins", "beta"):
        return name.removesuffix("s")
    side = "rejected" if re.search(REJECTED, name) else "chosen" if re.search(CHOSEN, name) else None
    if side is None or re.search("ids|batch|input|text|mask|weight", name):
        return None
    return f"reference_{side}" if re.search(r"(^|_)(ref|reference)(_|$)", name) else side


def takes_rewards(target: Any) -> bool:
    """Whether this looks like `loss(r_chosen, r_rejected)`, perhaps with a margin or a reference."""
    roles = [pair_role(name) for name in required(target)]
    return {"chosen", "rejected"} <= set(roles) and None not in roles and len(set(roles)) == len(roles)


def takes_states(target: Any) -> bool:
    """Whether this looks like `pool(h, mask)`."""
    names = required(target)
    return len(names) == 2 and bool(re.fullmatch(r"h|hs|.*hidden.*|.*states?|.*embeddings|embs?", names[0]))
