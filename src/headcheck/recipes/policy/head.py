"""An exported head, read without torch, which `impl.heads.load_linear_head` would import."""

import importlib.util
import json
import textwrap
from pathlib import Path
from typing import Any, NoReturn

import jsonschema
import numpy as np

from headcheck.support.errors import UsageError
from headcheck.support.files import read_text
from headcheck.support.records import without_repeats

Head = dict[str, Any]  # the document, with `W` and `b` as float64 arrays

MAX_BYTES = 16 * 2**20
MAX_WEIGHT = 1e100  # so that no logit overflows


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _check_schema(document: object) -> None:
    package = importlib.util.find_spec("headcheck.impl")
    assert package and package.origin
    schema = json.loads(Path(package.origin).with_name("linear-head.schema.json").read_bytes())
    for error in jsonschema.Draft202012Validator(schema).iter_errors(document):
        raise ValueError(f"at {error.json_path}: {textwrap.shorten(error.message, 200)}")


def read_head(path: Path) -> Head:
    """Read an exported head, and refuse one that breaks its format."""
    text = read_text(path, MAX_BYTES)
    try:
        head: Head = json.loads(text, object_pairs_hook=without_repeats, parse_constant=_refuse)
        _check_schema(head)
        classes, dim = len(head["classes"]), int(head["dim"])
        if [len(row) for row in head["W"]] != [dim] * classes or len(head["b"]) != classes:
            raise ValueError(f"each of {classes} classes needs a row of {dim} weights in W, and one b")
        W, b = np.array(head["W"], dtype=np.float64), np.array(head["b"], dtype=np.float64)
        if max(np.abs(W).max(), np.abs(b).max()) > MAX_WEIGHT:
            raise ValueError(f"a weight is over the limit of {MAX_WEIGHT:g}")
    except (ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{path}: not an exported head: {error}") from None
    return head | {"dim": dim, "W": W, "b": b}
