"""Read what a model's parameters or keys are for from their names, and spell the calls that they suggest."""

import contextlib
import enum
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from headcheck.auditing.standalone.calling import Batch, Call, Fields, FunctionModule, inputs


class Purpose(enum.Enum):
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


PADDING_ROLES = (Purpose.PADS, Purpose.REAL, Purpose.PADDING, Purpose.MASK)
LABEL_ROLES = (Purpose.LABELS, Purpose.STARTS, Purpose.ENDS)
CHOSEN = "chosen|preferred|winner|better|win|good|pos|_w$|_w_"
REJECTED = "rejected|dispreferred|loser|worse|lose|bad|neg|_l$|_l_"


@dataclass(frozen=True)
class Argument:
    """A parameter of a function, or a key of a batch."""

    name: str
    required: bool = True
    positional: bool = False

    @property
    def rejected(self) -> bool:
        """Whether it is for the rejected rows of a batch of pairs."""
        return "rejected" in self.name

    @property
    def role(self) -> Purpose | None:
        """The role that the name states, if any."""
        bare = re.sub("_?(chosen|rejected)_?", "", self.name.lower()) or "ids"
        return next((role for role in Purpose if re.fullmatch(role.value, bare)), None)


def parameters(target: Any) -> list[inspect.Parameter]:
    """The parameters of a function or of a module's `forward`; none if they cannot be read."""
    target = target.function if isinstance(target, FunctionModule) else target
    try:
        return list(inspect.signature(getattr(target, "forward", target)).parameters.values())
    except (TypeError, ValueError):
        return []


def required(target: Any) -> list[str]:
    """The names of the parameters that have no default."""
    return [slot.name for slot in slots(target) if slot.required]


def slots(target: Any) -> list[Argument]:
    """The parameters that might take a tensor: those with no default, or with None."""
    return [
        Argument(p.name, p.default is p.empty, p.kind is p.POSITIONAL_ONLY)
        for p in parameters(target)
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and (p.default is p.empty or p.default is None)
    ]


def pair_role(name: str) -> str | None:
    """Which value of a preference loss a parameter takes, as in "chosen" or "reference_rejected"."""
    name = name.lower()
    if name in ("margin", "margins", "beta"):
        return name.removesuffix("s")
    if not re.search(f"{CHOSEN}|{REJECTED}", name) or re.search("ids|batch|input|text|mask|weight", name):
        return None
    side = "rejected" if re.search(REJECTED, name) else "chosen"
    return f"reference_{side}" if re.search(r"(^|_)(ref|reference)(_|$)", name) else side


def takes_rewards(target: Any) -> bool:
    """Whether this looks like `loss(r_chosen, r_rejected)`, perhaps with a margin or a reference."""
    roles = [pair_role(name) for name in required(target)]
    return {"chosen", "rejected"} <= set(roles) and None not in roles and len(set(roles)) == len(roles)


def takes_states(target: Any) -> bool:
    """Whether this looks like `pool(h, mask)`."""
    names = required(target)
    return len(names) == 2 and bool(re.fullmatch(r"h|hs|.*hidden.*|.*states?|.*embeddings|embs?", names[0]))


USUAL = [Argument("input_ids"), Argument("attention_mask", False), Argument("token_type_ids", False)]
USUAL_NAMES = [slot.name for slot in USUAL]
_VALUES = {
    Purpose.IDS: "ids",
    Purpose.TEXTS: "ids",
    Purpose.TYPES: "types",
    Purpose.DECODER: "decoder_ids",
    Purpose.LENGTHS: "lengths",
    Purpose.OFFSETS: "(lengths.cumsum(0) - lengths).to(ids)",
    Purpose.LABELS: "labels",
    Purpose.STARTS: "starts",
    Purpose.ENDS: "ends",
}
# Each meaning that an argument about padding may have, with its spellings, the likeliest first.
_REAL, _PADS = ("mask", "mask.bool()", "mask.float()"), ("pads", "pads.long()", "pads.float()")
_BROADCAST = ("[:, None, None]", "[:, None]")
_ANY_REAL = (*_REAL, *(f"mask.bool(){axes}" for axes in _BROADCAST))
_ANY_PADS = (*_PADS, *(f"pads{axes}" for axes in _BROADCAST))
_MEANINGS: dict[Purpose | None, list[tuple[str, ...]]] = {
    Purpose.REAL: [_REAL],
    Purpose.PADS: [_PADS],
    Purpose.MASK: [_ANY_REAL, _ANY_PADS],
    Purpose.PADDING: [_ANY_PADS, _ANY_REAL],
    None: [_REAL, _PADS, ("lengths",)],
}
_NOT_PADDING = re.compile(
    "pos|cache|past|embed|state|hidden|^[hc][x0]?$|weight|temp|output|return|memory|device"
)


@dataclass(frozen=True)
class Packing:
    """How values reach a callee: as its arguments, or in one dict or tuple."""

    callee: str
    slots: list[Argument]
    container: str = ""  # "dict", "Fields" or "tuple"
    after: str = ""  # further arguments

    def expression(self, values: dict[str, str]) -> str:
        """The call, with an expression for each slot that is given one."""
        given = [(slot, values[slot.name]) for slot in self.slots if slot.name in values]
        if self.container == "tuple":
            text = f"({', '.join(value for _, value in given)})"
        elif self.container:
            text = repr_dict({slot.name: value for slot, value in given})
            text = text if self.container == "dict" else f"Fields({text})"
        else:
            text = ", ".join(value if slot.positional else f"{slot.name}={value}" for slot, value in given)
        return f"{self.callee}({text}{self.after})"


@dataclass
class Reading:
    """What the names say of each slot, and the one slot about padding on which they may leave a doubt."""

    values: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    ids: Argument | None = None
    padding: Argument | None = None
    unknown: list[str] = field(default_factory=list)  # required, and with no role

    def meanings(self) -> list[tuple[str, ...]]:
        """What the padding slot may mean. An empty spelling leaves it out."""
        if self.padding is None:
            return [("",)]
        if self.padding.role is None and not self.padding.required:
            return [("",), *_MEANINGS[None]]
        return _MEANINGS[self.padding.role]


def read_slots(slots: list[Argument], has_types: bool, guess: bool = True) -> Reading:
    """Give each slot the value that its name asks for. With `guess`, names that say nothing are used too."""
    found, taken = Reading(), set()
    ranked = sorted(slots, key=lambda slot: (not slot.required, slot.role is not Purpose.IDS))
    masks = [slot for role in PADDING_ROLES for slot in slots if slot.role is role and not slot.rejected]
    found.padding = min(masks, key=lambda slot: not slot.required, default=None)
    for slot in ranked:
        value = slot.role and _VALUES.get(slot.role)
        if not value or (value, slot.rejected) in taken:
            continue
        if not slot.required and (value == "decoder_ids" or (value == "types" and not has_types)):
            continue
        taken.add((value, slot.rejected))
        filled = found.labels if slot.role in LABEL_ROLES else found.values
        filled[slot.name] = f"rejected_{value}" if slot.rejected else value
        found.ids = slot if value == "ids" and not slot.rejected else found.ids
    found.values |= {s.name: "rejected_mask" for s in slots if s.rejected and s.role in PADDING_ROLES}
    rest = [slot for slot in ranked if slot.name not in found.values | found.labels and slot != found.padding]
    nameless = [slot for slot in rest if slot.role is None and guess]
    if found.ids is None and nameless:
        found.ids = nameless.pop(0)
        found.values[found.ids.name] = "ids"
    if found.ids and any(slot.role is Purpose.OFFSETS for slot in slots):
        found.values[found.ids.name] = "ids[mask.bool()]"
    elif found.padding is None and "lengths" not in found.values.values():
        found.padding = next((s for s in nameless if s.required or not _NOT_PADDING.search(s.name)), None)
    found.unknown = [slot.name for slot in rest if slot.required and slot not in (found.ids, found.padding)]
    return found


def time_first(values: dict[str, str]) -> dict[str, str]:
    """The values for a model that takes `[T, B]`. Masks stay `[B, T]`, as in torch."""
    return values | {name: f"{value}.T" for name, value in values.items() if value.endswith(("ids", "types"))}


class _Recording(Fields):
    """A batch that has every key that is asked of it, and notes which those are."""

    def __init__(self, fill: Callable[[Argument], Any], asked: dict[str, Argument]) -> None:
        super().__init__({slot.name: fill(slot) for slot in USUAL[:2]})
        vars(self).update(fill=fill, asked=asked, attributes=False)

    def __getitem__(self, key: str) -> Any:
        self.asked[key] = Argument(key)
        return self.fill(Argument(key))

    def __contains__(self, key: Any) -> bool:
        role = self.asked.setdefault(key, Argument(key, False)).role
        return role not in (None, Purpose.OTHER, Purpose.DECODER)

    def get(self, key: str, default: Any = None) -> Any:
        return self.fill(Argument(key)) if key in self else default

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default) if default else self[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or Argument(name).role is None:
            raise AttributeError(name)
        self.attributes = True
        return self[name]


def dict_packing(model: Any, callee: str, call: Call, batch: Batch, after: str = "") -> Packing:
    """Find the keys that a callee reads from its one argument, by giving it a dict that records them."""
    asked: dict[str, Argument] = {}
    names = inputs(call, batch) | {"labels": torch.zeros(len(batch["ids"]), dtype=torch.long)}
    container = "dict"
    for mask, other in (("mask", "ids"), ("mask.bool()", "ids"), ("pads", "mask"), ("mask", "lengths")):

        def fill(slot: Argument, mask: str = mask, other: str = other) -> Any:
            usual = _VALUES.get(slot.role or Purpose.OTHER, "ids" if [*asked][:1] == [slot.name] else other)
            text = mask if slot.role in PADDING_ROLES else re.sub("starts|ends", "labels", usual)
            return eval(text, dict(names))

        recording = _Recording(fill, asked)
        with contextlib.suppress(Exception), torch.no_grad():
            eval(f"{callee}(batch{after})", {"model": model, "batch": recording})
        container = "Fields" if recording.attributes else container
    own = [slot for slot in asked.values() if isinstance(slot.name, str)]
    incidental = all(slot.role in LABEL_ROLES or slot in USUAL[1:] or not slot.required for slot in own)
    if incidental and not read_slots(own, False, False).ids:
        own = [*(slot for slot in USUAL if slot.name not in asked), *own]  # it passes `**batch` on
    elif not any(slot.name == "input_ids" or slot.role in (Purpose.IDS, Purpose.TEXTS, None) for slot in own):
        own = [USUAL[0], *own]
    return Packing(callee, own, container, after)


def step_expressions(
    model: Any, call: Call, batch: Batch, given: dict[str, str], after: str
) -> Iterator[str]:
    """How Lightning's `training_step` might take its batch, when `forward` takes the values `given`."""
    packing = dict_packing(model, "model.training_step", call, batch, after)
    reading = read_slots(packing.slots, "types" in batch)
    values = {name: given.get(name, value) for name, value in reading.values.items()} | reading.labels
    if slot := reading.padding:
        masks = [value for value in given.values() if value.startswith(("mask", "pads"))]
        stated = slot.role in (Purpose.REAL, Purpose.PADS) or not masks
        values[slot.name] = given.get(slot.name) or (reading.meanings()[0][0] if stated else masks[0])
    if not reading.unknown:
        values = {name: value for name, value in values.items() if value}
        yield packing.expression(values)
        if not reading.labels:  # it may pass `**batch` on to a model that takes labels
            labelled = Packing(packing.callee, [*packing.slots, Argument("labels")], packing.container, after)
            yield labelled.expression(values | {"labels": "labels"})
    own = list(given.values())
    orders = [[*own, "labels"], [own[0], "labels", *own[1:]], ["labels", *own], [own[0], "labels"]]
    orders += [[f"({', '.join(own)})", "labels"], [repr_dict(given), "labels"]]
    yield from dict.fromkeys(f"model.training_step(({', '.join(order)}){after})" for order in orders)


def repr_dict(values: dict[str, str]) -> str:
    """A dict display of expressions."""
    return "{" + ", ".join(f"{name!r}: {value}" for name, value in values.items()) + "}"
