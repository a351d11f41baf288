"""Take the secrets out of a run's record, before the judge, its cache or any report can hold them."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path

from headcheck.engine.caching.dependencies import Kind, split
from headcheck.engine.launch import variables
from headcheck.engine.model import Job, Outcome, Record, Tree
from headcheck.support.redaction import DOTENV_NAME, Secrets, Variable, dotenv_near, dotenv_variables

_PATHS = (Kind.CONTENT, Kind.EXISTENCE, Kind.NATIVE)


@dataclasses.dataclass(frozen=True)
class _Readable:
    """What a job's runs could read."""

    variables: tuple[Variable, ...]
    suite: str  # its digest
    job: Job = dataclasses.field(compare=False)


def _folders_read_in_place(tree: Tree) -> list[Path]:
    """Git ignores a `.env` file, so it is borrowed. So are the project's siblings."""
    folders = [Path(tree.origin or "", path) for path in (".", *tree.borrowed, *tree.links)]
    if tree.repository and tree.origin != tree.repository:
        folders += [*Path(tree.repository).glob("*/"), *Path(tree.origin or "").parent.glob("*/")]
    return folders


def _secrets(readable: _Readable) -> Secrets:
    job, found = readable.job, list(readable.variables)
    files = job.suite.files
    for path, data in files.items():
        if DOTENV_NAME.fullmatch(path.rpartition("/")[2]):
            found += dotenv_variables(data)
    if job.environment.native:
        found += dotenv_near([Path.cwd(), Path.home(), *_folders_read_in_place(job.suite)])
    code = [data.decode(errors="replace") for path, data in files.items() if path.endswith(".py")]
    return Secrets(
        found, "\n".join([sys.prefix, str(Path.cwd()), *files, *code, *job.subject.modules.values()])
    )


@functools.lru_cache(maxsize=8)
def _filters(readable: _Readable) -> tuple[Secrets, Callable[[str], str]]:
    """The secrets, and what gives a dependency as it may be stored."""
    secrets, files = _secrets(readable), readable.job.suite.files

    @functools.lru_cache(maxsize=2**14)  # every run names much the same
    def storable(dependency: str) -> str:
        kind, name = split(dependency)
        if kind in _PATHS and name not in files and secrets.hide(name) != name:
            return Kind.UNSEEN.of("secret")
        return dependency

    return secrets, storable


def hide_secrets(record: Record, job: Job) -> Record:
    """The record without them. Attachments are not text to show, so their reader gets `secrets` instead."""
    secrets, storable = _filters(_Readable(tuple(variables(job.environment).items()), job.suite.digest, job))

    def hidden(outcome: Outcome) -> Outcome:
        if not (outcome.reason or outcome.details):
            return outcome
        reason, details = secrets.hide(outcome.reason), secrets.hide_within(outcome.details)
        return dataclasses.replace(outcome, reason=reason, details=details)

    record.outcomes = list(map(hidden, record.outcomes))
    record.refused = tuple(map(secrets.hide, record.refused))
    record.names = secrets.hide_within(record.names)
    record.dependencies = list(map(storable, record.dependencies))
    record.unimportable = record.unimportable and secrets.hide(record.unimportable)
    record.violation = record.violation and type(record.violation)(secrets.hide(record.violation))
    if job.plan.attachments:
        record.secrets = secrets
    return record
