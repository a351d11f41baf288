"""Read a model's settings from its folder or from the hub, without importing torch."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headcheck.support.errors import UsageError, one_line
from headcheck.support.extras import need
from headcheck.support.files import read_text

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def model_json(name: str, file: str, extra: str = "audit") -> Any:
    """A JSON file of a folder or a hub repository; None if it has no such file."""
    path = Path(name, file)
    if not Path(name).is_dir():
        need(extra, "huggingface_hub")
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(name, file))
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise UsageError(
                f"{name}: not a folder, and the hub does not give it ({one_line(error)})"
            ) from None
    if not path.exists():
        return None
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(document, list if file == "modules.json" else dict):
        raise UsageError(f"{path}: not a model's {file}")
    return document


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the bars that transformers draws while it loads a model."""
    if "transformers" in sys.modules:
        from transformers.utils import logging as switches

        was_on = switches.is_progress_bar_enabled()
        switches.disable_progress_bar()  # type: ignore[no-untyped-call,unused-ignore]
        try:
            yield
        finally:
            if was_on:
                switches.enable_progress_bar()  # type: ignore[no-untyped-call,unused-ignore]
    else:
        yield
