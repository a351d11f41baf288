"""Fill the HTML templates of `headcheck/templates`. Every value is escaped, unless a template says not to."""

import functools
from collections.abc import Iterable
from pathlib import Path

import jinja2

from headcheck.support.reporting.blocks import Block, plural, spans
from headcheck.support.reporting.markup import printable


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[2] / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"spans": spans, "plural": plural, "kind": lambda block: type(block).__name__}
    return environment


def page(template: str, **values: object) -> str:
    """A filled template, as in `page("report.html", title="Audit", blocks=[])`."""
    return printable(_templates().get_template(template).render(values))


def render(blocks: Iterable[Block], title: str) -> str:
    """The blocks as one page that needs no other file."""
    return page("report.html", title=title, blocks=list(blocks))
