"""`EncoderConfig`."""

import math

import encoder
from headcheck.properties.case import Case
from headcheck.properties.encoder.inputs import SMALL, config

DEFAULTS = {
    "vocab": 32768,
    "max_len": 512,
    "d_model": 1024,
    "n_heads": 16,
    "n_layers": 24,
    "d_ff": 4096,
    "dropout": 0.1,
    "attn_dropout": 0.1,
    "eps": 1e-5,
    "pad_id": 0,
    "tied": True,
    "checkpointing": False,
}
SIZES = list(DEFAULTS)[:6]
SMALLEST = {**dict.fromkeys(SIZES, 1), "dropout": 0, "attn_dropout": 0.0, "eps": 1e-30}
REFUSED: dict[str, list[object]] = {
    **{name: [0, -2, 8.0, "8", None] for name in SIZES},
    "n_heads": [0, -2, 2.0, "2", None, 3, 16],
    "dropout": [-0.01, 1.0, 1.5, math.nan, "0.1"],
    "attn_dropout": [-0.01, 1.0, 1.5, math.nan, "0.1"],
    "eps": [0.0, -1e-5, math.inf, math.nan, "1e-5"],
    "pad_id": [-1, 11, 1.0, None],
    "tied": ["false", None],
    "checkpointing": ["false", None],
}


def test_EncoderConfig_has_the_contract_fields_and_defaults() -> None:
    """`EncoderConfig` is a dataclass with the contract's fields, in its order and with its defaults."""
    with Case(encoder) as case:
        case.run("import dataclasses")
        case.equal("list(dataclasses.asdict(encoder.EncoderConfig()).items())", list(DEFAULTS.items()))


def test_EncoderConfig_accepts_the_edges_of_its_ranges() -> None:
    """Sizes start at 1, rates at 0, and `pad_id` may be the last token."""
    largest = {**SMALL, "n_heads": 8, "dropout": 0.999, "attn_dropout": 0.999, "eps": 2, "pad_id": 10}
    with Case(encoder) as case:
        case.run("import dataclasses")
        for settings in (SMALLEST, largest):
            case.equal(f"dataclasses.asdict({config(settings)})", {**DEFAULTS, **settings})


def test_EncoderConfig_refuses_values_that_are_not_allowed() -> None:
    """`EncoderConfig` refuses a value of the wrong type or out of range, and heads that do not divide `d`."""
    with Case(encoder) as case:
        case.run("from math import inf, nan")
        for name, wrong in REFUSED.items():
            for value in wrong:
                case.refuses(config(SMALL, **{name: value}))


def test_EncoderConfig_from_dict_takes_some_or_all_fields() -> None:
    """`from_dict` takes some or all fields, and `"norm": "pre_ln"` and `"activation": "gelu"`."""
    whole = {**SMALL, "tied": False, "checkpointing": True}
    for fields in ({}, {"n_layers": 2}, whole):
        for more in ({}, {"norm": "pre_ln"}, {"norm": "pre_ln", "activation": "gelu"}):
            with Case(encoder, settings={**more, **fields}) as case:
                case.holds(
                    f"encoder.EncoderConfig.from_dict(settings=settings) == {config(fields)}",
                    "the config has these fields, and the defaults for the rest",
                )
                case.unchanged("settings")


def test_EncoderConfig_from_dict_refuses_what_it_cannot_build() -> None:
    """`from_dict` refuses another norm or activation, an unknown key and an invalid field."""
    with Case(encoder) as case:
        for settings in (
            {"norm": "post_ln"},
            {"activation": "relu"},
            {"norm": "gelu"},
            {"n_layer": 2},
            {"n_heads": 7},
        ):
            case.refuses(f"encoder.EncoderConfig.from_dict({settings})")
