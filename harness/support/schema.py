"""The JSON Schemas of our reports and settings files."""

import functools
import json
import math
from pathlib import Path
from typing import Any

from headcheck.support.errors import UsageError


@functools.cache
def schema(name: str) -> dict[str, Any]:
    loaded: dict[str, Any] = json.loads((Path(__file__).parents[1] / "schemas" / f"{name}.json").read_bytes())
    return loaded


def _has_nan(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_nan, value.values()))
    return isinstance(value, float) and math.isnan(value)


def require(document: object, name: str, path: Path) -> None:
    """Refuse a user's file that does not fit its schema."""
    import jsonschema

    error = jsonschema.exceptions.best_match(
        jsonschema.Draft202012Validator(schema(name)).iter_errors(document)
    )
    if error is not None:
        key = ".".join(map(str, error.absolute_path))
        raise UsageError(f"{path}: {key + ': ' if key else ''}{error.message[:300]}")
    if _has_nan(document):
        raise UsageError(f"{path}: nan is not a usable number")
