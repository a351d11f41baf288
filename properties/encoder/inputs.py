"""Small configs and batches, and the lines that build a model of them."""

from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from headcheck.oracles import encoder as oracle
from headcheck.properties.case import Case
from headcheck.properties.strategies import LAYOUTS, token_batches
from headcheck.properties.strategies.values import Bools, Floats, Ints
from headcheck.properties.tolerances import Tolerance

Settings = dict[str, Any]

# Rounding in float64, times what three layers of narrow LayerNorms can make of it. Float32 is 100 times off.
CLOSE = Tolerance(1e-9, 1e-9)
MODELS = ("Encoder", "MaskedLM", "Classifier")

# No two sizes are equal, and no value is a default, so that none can stand in for another.
SMALL: Settings = {
    "vocab": 11,
    "max_len": 7,
    "d_model": 8,
    "n_heads": 2,
    "n_layers": 3,
    "d_ff": 12,
    "dropout": 0.3,
    "attn_dropout": 0.2,
    "eps": 0.01,
    "pad_id": 4,
}
TINY: Settings = {**SMALL, "n_layers": 1}

# Right padding, none, left padding and gaps. The PAD id, 4, and 0 are real in places, and others pad.
IDS = np.array([[5, 4, 0, 9, 4], [1, 2, 10, 3, 4], [4, 7, 6, 0, 8], [2, 8, 4, 1, 9]])
MASK = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0]], dtype=np.bool_)


class Trial(NamedTuple):
    settings: Settings
    ids: Ints  # [B, T]
    mask: Bools


CORNERS = (
    Trial(TINY, IDS[:1, :1], MASK[:1, :1]),
    Trial(SMALL, IDS, MASK),
    Trial(
        {**TINY, "d_model": 6, "n_heads": 3, "eps": 1e-5, "pad_id": 0, "tied": False},
        np.arange(35).reshape(5, 7) % 11,
        np.arange(7) >= np.array([[0], [6], [1], [3], [0]]),
    ),
)


@st.composite
def trials(draw: st.DrawFn) -> Trial:
    d_model, n_heads = draw(st.sampled_from([(4, 1), (4, 4), (6, 3), (8, 2)]))
    settings = {
        **SMALL,
        "d_model": d_model,
        "n_heads": n_heads,
        "n_layers": draw(st.integers(1, 3)),
        "eps": draw(st.sampled_from([1e-5, 0.1])),
        "pad_id": draw(st.integers(0, 10)),
        "tied": draw(st.booleans()),
    }
    batch = draw(token_batches(layouts=LAYOUTS, max_len=7))
    return Trial(settings, batch.ids, batch.mask)


def config(settings: Settings, **changes: Any) -> str:
    written = ", ".join(f"{name}={value!r}" for name, value in {**settings, **changes}.items())
    return f"encoder.EncoderConfig({written})"


def table(kind: str, name: str = "model") -> str:
    return f"{name}.tok_emb.weight" if kind == "Encoder" else f"{name}.encoder.tok_emb.weight"


def build(case: Case, kind: str, settings: Settings, name: str = "model", dtype: str = "double") -> None:
    """A model in eval mode with wide weights, and its PAD row at zero. A classifier has three classes."""
    arguments = config(settings) + (", 3" if kind == "Classifier" else "")
    case.run(
        f"{name} = widen(encoder.{kind}({arguments}).{dtype}()).eval()",
        f"{table(kind, name)}.data[{settings['pad_id']}] = 0",
    )


def weights(case: Case, name: str = "model") -> dict[str, Floats]:
    found: dict[str, Floats] = case.value(f"{{key: as_array(w) for key, w in {name}.state_dict().items()}}")
    return found


def encoded(case: Case, settings: Settings, ids: Ints, mask: Bools | None) -> oracle.Encoded:
    """What the oracle makes of the batch, with the weights of the case's model."""
    return oracle.encode(weights(case), ids, mask, n_heads=settings["n_heads"], eps=settings["eps"])


def mlm_logits(case: Case, settings: Settings, ids: Ints, mask: Bools | None) -> Floats:
    hidden = encoded(case, settings, ids, mask).hidden
    return oracle.mlm_logits(weights(case), hidden, tied=settings.get("tied", True), eps=settings["eps"])


def values(name: str) -> str:
    """An expression for all of a model's parameters, with their dtypes."""
    return f"{{key: (w.dtype, w.tolist()) for key, w in {name}.state_dict().items()}}"


def refuses_naming(case: Case, line: str, text: str) -> None:
    """The line is refused, with a message that holds the expression `text`."""
    case.refuses(line)
    case.run(f"try:\n    {line}\nexcept ValueError as error:\n    message = str(error)")
    case.holds(f"{text} in message", "the message names what is at fault")
