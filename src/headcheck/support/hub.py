"""Read a model's settings from its folder or from the hub, without importing torch."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from headcheck.support.errors import UsageError
from headcheck.support.extras import need
from headcheck.support.files import read_json

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
CACHE_VARIABLES = r"(HF|HUGGINGFACE|TORCH|TIKTOKEN|.*TRANSFORMERS)\w*_(HOME|CACHE|CACHE_DIR)"
_DESCRIPTIONS = ("config.json", "adapter_config.json", "modules.json")  # every model has one of these


class NoSuchModel(UsageError):
    """The hub answered that it does not give this model."""


class HubUnreachable(UsageError):
    """The hub did not answer, so whether it has the model is unknown."""


@dataclass(frozen=True)
class Place:
    """Where a model's files are: a folder or a hub repository, perhaps at a revision or in a subfolder."""

    name: str
    revision: str | None = None
    subfolder: str | None = None
    extra: str = "audit"  # of headcheck, which brings the hub's client

    def __str__(self) -> str:
        inside = f"{self.name.rstrip('/')}/{self.subfolder}" if self.subfolder else self.name
        return f"{inside}@{self.revision}" if self.revision else inside

    def keywords(self) -> dict[str, Any]:
        """The revision and the subfolder, as `from_pretrained` takes them."""
        return {key: value for key in ("revision", "subfolder") if (value := getattr(self, key))}

    def _cached(self, file: str) -> Any:
        """A path if the download cache has the file, None if it knows nothing, and else a mark of absence."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(
            self.name, str(PurePosixPath(self.subfolder or "", file)), revision=self.revision
        )

    def _refusal(self, error: BaseException) -> UsageError | None:
        """What a failed request says about the model; None if only the file is absent."""
        from huggingface_hub import errors

        unanswered = isinstance(error, errors.LocalEntryNotFoundError)
        error = (error.__cause__ or error) if unanswered else error
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.RevisionNotFoundError):
            return NoSuchModel(f"{self.name}: the hub has no revision {self.revision!r} of this model")
        if isinstance(error, errors.GatedRepoError):
            return UsageError(f"{self}: this model is gated: accept its terms on the hub, and log in")
        if status in (401, 403) or isinstance(
            error, errors.RepositoryNotFoundError | errors.HFValidationError
        ):
            return NoSuchModel(f"{self}: no such folder, and the hub has no such model, or keeps it private")
        # A mirror's 404 does not say whether it is the file or the model that is absent.
        if status == 404 or (isinstance(error, errors.EntryNotFoundError) and not unanswered):
            return None
        return HubUnreachable(
            f"{self}: the hub is offline or out of reach, and the download cache lacks this "
            f"({type(error).__name__}). Go online, unset HF_HUB_OFFLINE, or name a folder"
        )

    def has_any(self, files: Sequence[str]) -> bool:
        """Whether one of the files is there. Nothing is downloaded."""
        if Path(self.name).is_dir():
            return any(Path(self.name, self.subfolder or "", file).exists() for file in files)
        need(self.extra, "huggingface_hub")
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        known = {file: self._cached(file) for file in files}
        if any(isinstance(path, str) for path in known.values()):
            return True
        for file in [file for file in files if known[file] is None]:
            try:
                return bool(get_hf_file_metadata(hf_hub_url(self.name, file, **self.keywords())))
            except Exception as error:
                if refusal := self._refusal(error):
                    raise refusal from None
        return False

    def _path(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return Path(self.name, self.subfolder or "", file)
        need(self.extra, "huggingface_hub")
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, **self.keywords()))
        except Exception as error:
            refusal = self._refusal(error)
        cached = any(isinstance(self._cached(other), str) for other in _DESCRIPTIONS)
        if refusal is None or (cached and isinstance(refusal, HubUnreachable)):
            return None  # offline, a model is what the cache holds of it
        raise refusal

    def json(self, file: str) -> Any:
        """The contents of a JSON file; None if there is no such file."""
        if (path := self._path(file)) is None or not path.exists():
            return None
        document = read_json(path)
        if not isinstance(document, list if file == "modules.json" else dict):
            raise UsageError(f"{path}: not a model's {file}")
        return document


def model_json(name: str, file: str, extra: str = "audit") -> Any:
    """A JSON file of a folder or a hub repository; None if it has no such file."""
    return Place(name, extra=extra).json(file)


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the bars that transformers draws while it loads a model."""
    with contextlib.ExitStack() as stack:
        if "transformers" in sys.modules:
            from transformers.utils import logging as switches

            if switches.is_progress_bar_enabled():
                stack.callback(switches.enable_progress_bar)
            switches.disable_progress_bar()  # type: ignore[no-untyped-call,unused-ignore]
        yield


def caches() -> list[str]:
    """The folders in which libraries keep their downloads."""
    named = [value for key, value in os.environ.items() if re.fullmatch(CACHE_VARIABLES, key) and value]
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folders = [*map(Path, named), home / "huggingface", home / "torch"]
    found = [folder.expanduser().resolve() for folder in folders]
    return [str(folder) for folder in found if not Path.cwd().is_relative_to(folder)]
