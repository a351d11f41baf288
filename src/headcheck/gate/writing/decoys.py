"""Importing this makes each `.env` file read as if it held the decoys that `HEADCHECK_DECOYS` lists.

A run's parent imports it before any of the project's code. No file is changed.
"""

import builtins
import io
import json
import os
import shlex
from typing import Any

from headcheck.support.redaction import DOTENV_NAME, dotenv_variables

_DECOYS, _real_open = json.loads(os.environ.get("HEADCHECK_DECOYS", "{}")), io.open


def _open(file: Any, mode: str = "r", *arguments: Any, **named: Any) -> Any:
    name = "" if isinstance(file, int) else os.path.basename(os.fsdecode(file))  # noqa: PTH119
    if not (DOTENV_NAME.fullmatch(name) and mode.strip("bt") == "r"):
        return _real_open(file, mode, *arguments, **named)
    with _real_open(file, "rb") as opened:
        variables = dotenv_variables(opened.read())
    text = "".join(f"{key}={shlex.quote(_DECOYS.get(key, value))}\n" for key, value in variables)
    return io.BytesIO(text.encode()) if "b" in mode else io.StringIO(text)


if _DECOYS:
    builtins.open = io.open = _open
