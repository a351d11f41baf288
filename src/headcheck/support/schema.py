"""Validate settings and stored reports against the JSON Schemas in `headcheck/schemas`."""

import difflib
import functools
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headcheck.support.errors import UsageError

if TYPE_CHECKING:
    from jsonschema import ValidationError


@functools.cache
def schema(name: str) -> dict[str, Any]:
    """The schema with this name, such as "assignment", with any that it refers to put in place."""

    def resolve(part: dict[str, Any]) -> dict[str, Any]:
        other = str(part.get("$ref"))
        # With an id, the other's references to its own `$defs` go on meaning those.
        return schema(other.removesuffix(".json")) | {"$id": other} if other.endswith(".json") else part

    text = (Path(__file__).parents[1] / "schemas" / f"{name}.json").read_bytes()
    loaded: dict[str, Any] = json.loads(text, object_hook=resolve)
    return loaded


def _has_nan(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_has_nan, value.values()))
    return isinstance(value, float) and math.isnan(value)


def _explain(error: "ValidationError") -> str:
    """jsonschema's message, or a plainer one: the nearest known key, or the schema's own `x-expected`."""
    rule: dict[str, Any] = dict(error.schema) if isinstance(error.schema, dict) else {}
    if error.validator == "additionalProperties" and isinstance(error.instance, dict):
        known = list(rule.get("properties", ()))
        key = next(key for key in error.instance if key not in known)
        close = difflib.get_close_matches(key, known, n=1)
        advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
        return f"there is no setting {key[:100]!r}: {advice}"
    if "x-expected" in rule:
        return f"must be {rule['x-expected']}, not {error.instance!r:.200}"
    return error.message[:300]


def require(document: object, name: str, path: Path, table: str = "") -> None:
    """Refuse a user's file that does not fit its schema. `table` names the part of it that `document` is."""
    import jsonschema

    validator = jsonschema.Draft202012Validator(schema(name))
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(document))
        if error is not None:
            key = " ".join(filter(None, [table and f"[{table}]", ".".join(map(str, error.absolute_path))]))
            raise UsageError(f"{path}: {key + ': ' if key else ''}{_explain(error)}")
        if _has_nan(document):
            raise UsageError(f"{path}: nan is not a usable number")
    except RecursionError:
        raise UsageError(f"{path}: its values are nested too deeply to read") from None
