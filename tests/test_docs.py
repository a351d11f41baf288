"""The manual names only commands, flags, pages and headings that exist."""

import re
import shlex
from pathlib import Path

import pytest

from headcheck.cli import COMMANDS, _parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def commands(page):
    """Whole lines of code blocks, and inline code that has more than a command's name and flags."""
    text = page.read_text("utf-8").replace("\\\n", " ")
    start = rf"headcheck ((?:{'|'.join(COMMANDS)})\b"
    lines = re.findall(rf"^(?:\$ |python3 tools/run\.py )?{start}.*)$", "\n".join(BLOCK.findall(text)), re.M)
    inline = re.findall(rf"`{start} [^`|\[]+ --[^`|\[]+ [^-`][^`|\[]*)`", BLOCK.sub("", text))
    return [re.split(r" (?:&&|\||>) ", line)[0] for line in lines + inline]


@each
def test_commands_parse(page):
    for command in commands(page):
        words = shlex.split(command, comments=True)
        if words[0] == "audit" and "--" in words:  # the rest is the script's
            words = words[: words.index("--")]
        assert _parser(words).parse_args(words).run, command


def test_every_command_is_shown():
    assert {command.split()[0] for page in PAGES for command in commands(page)} >= set(COMMANDS) - {"diff"}


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text("utf-8")))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    pages = {page.relative_to(index.parent).as_posix() for page in PAGES[1:] if page != index}
    assert set(re.findall(r"\]\((.*?)\)", index.read_text("utf-8"))) == pages
