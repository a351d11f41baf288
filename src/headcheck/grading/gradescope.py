"""Read who submitted what and when, from the `submission_metadata.yml` of a Gradescope export."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import IO, Any

import yaml

from headcheck.grading.people import Person, Submission
from headcheck.grading.tree import Damaged, File, Folder, Node, Unusable, folder_of, reading
from headcheck.support.names import printable

METADATA = "submission_metadata.yml"
MAX_METADATA_BYTES = 512 * 2**20

_FOLDER = re.compile(r"submission_\d+")


@dataclass
class FolderMetadata:
    """What the metadata says of one folder."""

    submitters: list[dict[str, str]] = field(default_factory=list)
    created: datetime | None = None


def read_metadata(file: File) -> dict[str, FolderMetadata]:
    """The entries by folder name. The file also holds every past result, so it is streamed, not loaded."""
    if file.size > MAX_METADATA_BYTES:
        raise Damaged(f"{METADATA} is larger than the limit of {MAX_METADATA_BYTES // 2**20} MiB")
    entries: dict[str, FolderMetadata] = defaultdict(FolderMetadata)
    try:
        with reading(file) as stream:
            for path, value in _scalars(stream):
                match path:
                    case [str(folder), "submitters", int(index), str(key)]:
                        people = entries[folder].submitters
                        people += [{} for _ in range(index + 1 - len(people))]
                        people[index][key] = value
                    case [str(folder), "created_at"] if value:
                        entries[folder].created = _moment(value, folder)
    except yaml.YAMLError as error:
        raise Damaged(f"{METADATA} is not valid YAML: {' '.join(str(error).split())}") from None
    return dict(entries)


def submissions(nodes: list[Node]) -> tuple[list[Submission], list[Node]]:
    """The submissions among `nodes`, and the nodes that are in none."""
    metadata = next(node for node in nodes if node.name == METADATA)
    if not isinstance(metadata, File):
        raise Damaged(f"{metadata.name} is not a regular file")
    entries = read_metadata(metadata)
    found: list[Submission] = []
    rest = []
    for node in nodes:
        if isinstance(node, Folder) and _FOLDER.fullmatch(node.name) and node.name in entries:
            entry = entries.pop(node.name)
            found += _submitters(entry, node)
        elif node is not metadata:
            rest.append(node)
    for name, entry in entries.items():
        absent = Unusable(name, f"{METADATA} lists it, but the export has no such folder")
        found += _submitters(entry, folder_of(name, [absent]))
    return found, rest


def _submitters(entry: FolderMetadata, folder: Folder) -> Iterator[Submission]:
    """A submission for each member of a group, all with the group's work."""
    for fields in entry.submitters or [{}]:
        name, sid, email = (printable(fields.get(key, "")).strip() for key in ("name", "sid", "email"))
        person = Person(name or email or folder.name, student_id=sid, email=email)
        yield Submission(person.name, person, folder, submitted=entry.created)


def _moment(text: str, folder: str) -> datetime:
    try:
        moment = datetime.fromisoformat(re.sub(r" (?=Z$|[+-]\d\d:?\d\d$)", "", text.replace(" UTC", "Z")))
    except ValueError:
        raise Damaged(f"{METADATA}: {folder} was created at {text!r}, which is not a time") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _scalars(stream: IO[bytes]) -> Iterator[tuple[list[Any], str]]:
    """Each value, with the keys (less Ruby's leading colon) and indices that lead to it."""
    path: list[Any] = []  # None stands where a mapping awaits its next key
    anchors: dict[str, str] = {}
    for event in yaml.parse(stream, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            path.append(None if isinstance(event, yaml.MappingStartEvent) else 0)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            path.pop()
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent) and path:
            if isinstance(event, yaml.AliasEvent):
                value = anchors.get(event.anchor or "", "")
            else:
                value = "" if not event.style and event.value in ("~", "null") else event.value
                if event.anchor:
                    anchors[event.anchor] = value
            if path[-1] is None:
                path[-1] = value.lstrip(":")
                continue
            yield path, value
        if path:
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
