"""Turn the bytes of a user's file into text.

Nothing here weighs one code page against another: statistical guesses are often wrong on short files, even
on valid UTF-8. A file is Unicode, or else it is in the one code page that the user named.
"""

import contextlib
import io
import json
import re
import tokenize
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from headcheck.support.errors import UsageError

ASSUMED = "it is not UTF-8, so it was read as Windows-1252 (--encoding names another code page)"
_CODE_PAGE: ContextVar[str | None] = ContextVar("code_page", default=None)
_DECLARATION = re.compile(r"\A((?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")


@contextlib.contextmanager
def using_encoding(encoding: str | None) -> Iterator[None]:
    """Within the block, read files that are not Unicode in this encoding. None changes nothing."""
    try:
        b"a".decode(encoding or "utf-8", "ignore")
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {encoding}: no such encoding; try cp1251, gbk or mac-roman") from None
    token = _CODE_PAGE.set(encoding or _CODE_PAGE.get())
    try:
        yield
    finally:
        _CODE_PAGE.reset(token)


def named_encoding() -> str | None:
    """The encoding that `using_encoding` has put in force, if any."""
    return _CODE_PAGE.get()


def decode(data: bytes, tell: Callable[[str], object] = str) -> str:
    """Text with LF line ends, from UTF-8, UTF-16 or UTF-32, or else from the user's code page.

    `tell` is called with a note if bytes were lost, or if Windows-1252 was assumed because none was named.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        named = _CODE_PAGE.get()
        text = data.decode(named or "cp1252", "replace")
        if not named or "\ufffd" in text:
            tell(f"it is neither UTF-8 nor {named}, so some characters were lost" if named else ASSUMED)
    return io.StringIO(text, newline=None).read()


def decode_source(data: bytes, tell: Callable[[str], object] = str) -> str:
    """Python source, read in the encoding that it declares or else as `decode` reads it.

    The declaration is changed to UTF-8, in which every copy of the source is written.
    """
    with contextlib.suppress(SyntaxError, LookupError, ValueError):
        declared, _ = tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)
        data = data if declared.startswith("utf") else data.decode(declared).encode()
    return _DECLARATION.sub(r"\1utf-8", decode(data, tell=tell))
