"""Decide which roster entries each submission belongs to. A match that could go two ways is never made."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable

from headcheck.grading.people import Enrolled, Person, Submission, is_group_name
from headcheck.support.names import fold, same_key


def _spellings(name: str) -> set[str]:
    """The name run together as Canvas writes it, from each of its words on, accented letters kept or not."""
    words = re.split(r"[\s,_]+", name.strip())
    orders = [" ".join(words[start:] + words[:start]) for start in range(len(words))]
    return {fold(order) for order in orders} | {
        fold(order.encode("ascii", "ignore").decode()) for order in orders if fold(order).isascii()
    }


def _handles(person: Person) -> set[str]:
    """The ids that a plain folder might be named after."""
    ids = (person.login, person.email, person.email.partition("@")[0], person.student_id, person.canvas_id)
    return set(map(same_key, ids))


def _tagged(person: Person) -> set[str]:
    """The ids, each with its kind, so that a Canvas id never equals a Moodle id."""
    ids = {
        "canvas": person.canvas_id,
        "moodle": person.moodle_id,
        "id": person.student_id,
        "email": person.email,
    }
    return {f"{kind} {same_key(value).lstrip('0')}" for kind, value in ids.items() if value}


# The ways to match, surest first: what a submission and a roster entry must have in common.
_RULES: list[tuple[Callable[[Submission], set[str]], Callable[[Enrolled], set[str]]]] = [
    (lambda s: _tagged(s.person), lambda e: _tagged(e.person)),
    (lambda s: {same_key(s.name)}, lambda e: _handles(e.person)),
    (
        lambda s: {f"{fold(s.person.name)} {s.person.canvas_id or s.person.moodle_id}"},
        lambda e: {
            f"{name} {e.person.student_id}" for name in _spellings(e.person.name) if e.person.student_id
        },
    ),
    (lambda s: {same_key(s.person.name)}, lambda e: {same_key(e.person.name)}),
    (lambda s: {fold(s.person.name)}, lambda e: _spellings(e.person.name)),
    (lambda s: {s.person.canvas_id}, lambda e: {e.person.student_id}),
]


def _words(name: str) -> set[str]:
    return {fold(word) for word in re.split(r"[\s,_-]+", name)} - {""}


def is_under_own_name(submission: Submission, entry: Enrolled) -> bool:
    """Whether the download names this work after this person, and not after a group."""
    theirs, given = entry.person.name, submission.person.name
    blind = entry.worksheet is not None and fold(given) == fold(entry.worksheet.participant)
    if blind or not entry.named:
        return blind or not is_group_name(given)
    if fold(given) in _spellings(theirs) or _words(theirs) <= _words(given):
        return True
    if is_group_name(given) and not is_group_name(theirs):
        return False
    # One of the two may lack a middle name.
    shared = [word for word in _words(theirs) if len(word) > 1 and word in fold(given)]
    return len(shared) >= 2 or len(_words(given) & _words(theirs)) == len(_words(given)) > 1


def _is_someone_else(submission: Submission, entry: Enrolled) -> bool:
    """Whether the ids rule a match out. A Moodle group's number may by chance be a participant's."""
    one, other = submission.person, entry.person
    if one.moodle_id and other.moodle_id and not is_under_own_name(submission, entry):
        return True
    pairs = (
        (one.canvas_id, other.canvas_id),
        (one.moodle_id, other.moodle_id),
        (one.student_id, other.student_id),
    )
    return any(a and b and a != b for a, b in pairs) and not _tagged(one) & _tagged(other)


def _one_to_one(submissions: list[Submission], roster: dict[int, Enrolled]) -> dict[str, int]:
    """The roster index for each submission's name. A pair is made only where neither has a rival."""
    matched: dict[str, int] = {}
    for of_submission, of_entry in _RULES:
        taken = set(matched.values())
        entries: dict[str, set[int]] = defaultdict(set)
        for index, entry in roster.items():
            if index not in taken:
                for key in of_entry(entry) - {""}:
                    entries[key].add(index)
        candidates = {
            submission.name: {
                index
                for key in of_submission(submission)
                for index in entries.get(key, ())
                if not _is_someone_else(submission, roster[index])
            }
            for submission in submissions
            if submission.name not in matched
        }
        claims = Counter(index for found in candidates.values() for index in found)
        for name, found in candidates.items():
            if len(found) == 1 and claims[min(found)] == 1:
                matched[name] = min(found)
    return matched


def _groups(submissions: list[Submission], roster: dict[int, Enrolled]) -> dict[str, list[int]]:
    """The members of each submission that has the name of exactly one group on the roster."""
    members: dict[str, list[int]] = defaultdict(list)
    for index, entry in roster.items():
        members[fold(entry.group)].append(index)
    names = Counter(fold(submission.person.name) for submission in submissions)
    found = {}
    for submission in submissions:
        key, sender = fold(submission.person.name), submission.person.canvas_id
        group = [roster[index] for index in members.get(key, ())] if key else []
        ids = {entry.person.canvas_id for entry in group} - {""}
        is_one = names[key] == 1 and len({entry.group for entry in group}) == 1
        if is_one and not (sender and ids and sender not in ids):
            found[submission.name] = members[key]
    return found


def match(submissions: list[Submission], roster: list[Enrolled]) -> tuple[dict[str, list[int]], set[str]]:
    """The roster indices for each submission's name, and the names of those whose whole group is known.

    The roster's `submission` column comes first, then a student's own work, then their group's.
    """
    by_key = {same_key(submission.name): submission.name for submission in submissions}
    owners: dict[str, list[int]] = defaultdict(list)
    free = {}
    for index, entry in enumerate(roster):
        if entry.submission and same_key(entry.submission) in by_key:
            owners[by_key[same_key(entry.submission)]].append(index)
        else:
            free[index] = entry
    groups = _groups([each for each in submissions if each.name not in owners], free)
    whole = {*owners, *groups}
    own = _one_to_one([each for each in submissions if each.name not in whole], free)
    owners |= {name: [index] for name, index in own.items()}
    taken = set(own.values())
    owners |= {name: [index for index in found if index not in taken] for name, found in groups.items()}
    return {name: found for name, found in owners.items() if found}, whole
