"""Replace the values of environment variables in a text by their names, as in `Bearer ${HUB_TOKEN}`.

No run can be watched for all that it reads: a child process or a C library may do the reading. So every
value counts that a run could have read, unless it is plainly harmless.
"""

import base64
import contextlib
import html
import io
import json
import os
import random
import re
import string
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from headcheck.support.errors import UsageError
from headcheck.support.files import decode, read_bytes

SEED = 4  # characters by which a match is first found; no shorter value is hidden
# This many characters in a row give away a random key, and any other credential.
KEY_PART, CREDENTIAL_PART = 8, 12

DOTENV_NAME = re.compile(r"\.env([._-].+|rc)?|.+\.env|\.flaskenv")
_CREDENTIAL_NAME = re.compile(
    r"SECRET|PASSW|(TOKEN|API_?KEY|HOOK|(^|_)(KEY|PASS(PHRASE|CODE)?|PWD?|PIN|AUTH|CRED\w*|COOKIE|SALT))[_\d]*$",
    re.IGNORECASE,
)
_KEY = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12,}|[A-Za-z]{24,}")
_SETTING = re.compile(r"""(?<!\w)(\w+)["']?\s*[=:]\s*["']?([^\s"'&;,/][^\s"'&;,]*)""")  # of a DSN or JSON
_URL_PASSWORD = re.compile(r"://[^\s:/@]*:(\S+)@")
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\]")
_WORD_OR_NUMBERS = re.compile(r"[a-z]{1,15}|[A-Z]{1,15}|[A-Z][a-z]{1,14}|-?\d{1,9}([-+.,:e ]+\d{1,9})*")
_ELLIPSES = ("...", "…")
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # `lower` may change a length

Variable = tuple[str, str]


class _Form(NamedTuple):
    """One way in which a secret may be written."""

    name: str
    text: str  # in lower case
    least: int  # this much of it is hidden wherever it stands
    least_cut: int  # and this much of its start or end, beside an ellipsis


def _is_harmless(value: str, credential: bool) -> bool:
    if os.path.exists(value):  # noqa: PTH110 (`Path.exists` raises on a long value)
        return True
    if credential:
        return len(value) < SEED or (len(value) < 6 and value.isalpha())
    return len(value) < KEY_PART or bool(_PATH.match(value) or _WORD_OR_NUMBERS.fullmatch(value))


def _credentials_within(value: str, credential: bool) -> Iterator[str]:
    """The parts that code is likely to take out of a URL, a connection string or `user:password`."""
    for password in _URL_PASSWORD.findall(value):
        yield from (password, urllib.parse.unquote(password))
    yield from (part for name, part in _SETTING.findall(value) if _CREDENTIAL_NAME.search(name))
    if credential:
        yield from (part for part in re.split(r"[\s:,;]+", value) if not _is_harmless(part, credential=False))


def _spellings(value: str) -> Iterator[tuple[str, float]]:
    """The value as it is, escaped and encoded, each with the characters that one of its own takes."""
    data = value.encode(errors="backslashreplace")
    escaped = {value, repr(value)[1:-1], ascii(value)[1:-1], repr(data)[2:-1], json.dumps(value)[1:-1]}
    escaped |= {repr(text)[1:-1] for text in escaped}
    escaped |= {urllib.parse.quote(data, safe=""), urllib.parse.quote_plus(data), html.escape(value)}
    yield from ((text, 1) for text in escaped | {urllib.parse.quote(data), value.upper(), value[::-1]})
    yield data.hex(), 2
    for skipped in range(3):  # base64 depends on how many bytes come before
        whole_groups = data[skipped : len(data) - (len(data) - skipped) % 3]
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(whole_groups).decode(), 4 / 3


def _forms(name: str, value: str, least: int, least_cut: int) -> Iterator[_Form]:
    for text, width in _spellings(value):
        if len(text) >= SEED:
            whole = min(len(text), int(least * width))
            yield _Form(name, text.translate(_LOWER_CASE), whole, min(whole, int(least_cut * width)))


def _look_alike(text: str) -> str:
    """Random letters and digits in place of the text's, which owe it nothing but their kinds."""
    letters = "abcdef" if re.fullmatch(r"[\da-fA-F-]+", text) else string.ascii_lowercase
    dice = random.Random(len(text))

    def other(found: re.Match[str]) -> str:
        if found[0].isdigit():
            return dice.choice("123456789")
        return dice.choice(letters.upper() if found[0].isupper() else letters)

    return re.sub(r"[^\W_]", other, text)


class Secrets:
    """The values among some variables that must not be shown.

    One that stands in `public`, such as the project's code, is no secret unless it looks like a random key.
    With `credentials_only`, nor is one that neither its name nor its look marks as a credential.
    """

    def __init__(
        self, variables: Iterable[Variable], public: str = "", credentials_only: bool = False
    ) -> None:
        self.values: list[Variable] = []
        forms: set[_Form] = set()
        for name, written in variables:
            value, credential = written.strip(), bool(_CREDENTIAL_NAME.search(name))
            if _is_harmless(value, credential):
                continue
            found = [_forms(name, key, KEY_PART, SEED) for key in _KEY.findall(value)]
            if not found and value in public:
                continue
            for part in _credentials_within(value, credential):
                if not (_is_harmless(part, credential=True) or part in public):
                    found.append(_forms(name, part, CREDENTIAL_PART, SEED))
            if credential:
                found.append(_forms(name, value, CREDENTIAL_PART, SEED))
            elif found or not credentials_only:
                found.append(_forms(name, value, len(value) * 10, KEY_PART))
            if found:
                self.values.append((name, written))
                forms.update(*found)
        self._seeds: dict[str, list[tuple[_Form, int]]] = defaultdict(list)
        for form in sorted(forms):
            for offset in range(len(form.text) - SEED + 1):
                self._seeds[form.text[offset : offset + SEED]].append((form, offset))

    def decoys(self) -> dict[str, str]:
        """By name, a look-alike of each credential, and of each value with a password within it."""
        found: dict[str, str] = {}
        for name, value in self.values:
            parts = [value] if _CREDENTIAL_NAME.search(name) else _credentials_within(value, credential=False)
            for part in parts:
                found[name] = found.get(name, value).replace(part, _look_alike(part))
        return found

    def _matches(self, text: str) -> Iterator[tuple[int, int, str]]:
        """The start, end and name of each stretch that gives a secret away, by their starts."""
        text = text.translate(_LOWER_CASE)
        for start in range(len(text) - SEED + 1):
            for form, offset in self._seeds.get(text[start : start + SEED], ()):
                if start and offset and text[start - 1] == form.text[offset - 1]:
                    continue  # it has been followed from further left
                rest = form.text[offset:]
                length = len(os.path.commonprefix([text[start : start + len(rest)], rest]))  # noqa: RUF071
                end = start + length
                head = not offset and text.startswith(_ELLIPSES, end)
                tail = length == len(rest) and text.endswith(_ELLIPSES, 0, start)
                if length >= (form.least_cut if head or tail else form.least):
                    yield start, end, form.name

    def hide(self, text: str) -> str:
        """The text with `${NAME}` for each secret, be it whole, cut short, escaped or encoded."""
        if not self._seeds:
            return text
        pieces, done = [], 0
        for start, end, name in self._matches(text):
            if start >= done:
                pieces += [text[done:start], f"${{{name}}}"]
            done = max(done, end)
        return "".join([*pieces, text[done:]]) if pieces else text

    def hide_within(self, value: Any) -> Any:
        """`hide` on each string of a JSON value."""
        if isinstance(value, Mapping):
            return {key: self.hide_within(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self.hide_within(part) for part in value]
        return self.hide(value) if isinstance(value, str) else value


def dotenv_variables(data: bytes) -> list[Variable]:
    """What a `.env` file sets."""
    from dotenv.parser import parse_stream

    return [
        (line.key, line.value) for line in parse_stream(io.StringIO(decode(data))) if line.key and line.value
    ]


def dotenv_near(folders: Iterable[Path]) -> Iterator[Variable]:
    """What the `.env` files in these folders, and in those above them, set."""
    for folder in sorted({above for start in folders for above in (start, *start.parents)}):
        with contextlib.suppress(OSError):
            for name in sorted(filter(DOTENV_NAME.fullmatch, os.listdir(folder))):  # noqa: PTH208
                with contextlib.suppress(UsageError):  # such as a virtual environment of that name
                    yield from dotenv_variables(read_bytes(folder / name))


def own_credentials() -> Secrets:
    """The credentials that code in this process, or a program that it starts, may have read."""
    found, here = list(os.environ.items()), ""
    with contextlib.suppress(OSError):  # the working directory may be gone
        here = str(Path.cwd())
        found += dotenv_near([Path(here)])
    return Secrets(found, here, credentials_only=True)
