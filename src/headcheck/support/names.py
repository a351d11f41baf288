"""Names of people and files: decoding them, comparing them, and making them safe to show and to write."""

import contextlib
import hashlib
import re
import unicodedata
from collections.abc import Iterable

from headcheck.support.decoding import named_encoding

_RESERVED = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")
# Controls, line and paragraph separators, overrides of direction, and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def decode_name(raw: bytes) -> str:
    """A file name of unstated encoding: UTF-8, or else the code page that the user named.

    Where none was named it is DOS's, which Windows writes in a zip, unless Windows-1252 gives more letters.
    """
    with contextlib.suppress(UnicodeDecodeError):
        return raw.decode()
    if named := named_encoding():
        return raw.decode(named, "replace")
    dos, windows = raw.decode("cp850"), raw.decode("cp1252", "replace")
    return windows if _latin_letters(windows) > _latin_letters(dos) else dos


def _latin_letters(name: str) -> int:
    """How many accented letters a name has, not counting a capital that follows a small letter."""
    return sum(
        unicodedata.name(letter, "").startswith("LATIN") - (letter.isupper() and before.islower())
        for before, letter in zip(" " + name, name, strict=False)
        if not letter.isascii()
    )


def printable(text: str) -> str:
    """One line in NFC, with nothing in it that a terminal would obey or that would reorder its neighbours."""
    return _UNPRINTABLE.sub("\ufffd", unicodedata.normalize("NFC", text))


def fold(text: str) -> str:
    """Letters and digits only, without case or accents: what two spellings of one name have in common."""
    return "".join(c for c in unicodedata.normalize("NFKD", text).casefold() if c.isalnum())


def same_key(text: str) -> str:
    """A key that is equal for names that a file system or a person would take as the same."""
    return " ".join(printable(text).replace("’", "'").casefold().split())


def file_stem(name: str) -> str:
    """`name` where every file system takes it; otherwise a likeness of it, made distinct by a hash."""
    stem = re.sub(r"[^\w ,.'()@-]|^[ .-]|[ .]$", "_", name).encode()[:150].decode(errors="ignore")
    if stem == name and not _RESERVED.fullmatch(name):
        return name
    return f"{stem.replace('.', '_')}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def listed(found: Iterable[str], most: int = 5) -> str:
    """A few of the names, and how many more there are."""
    names = list(found)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
