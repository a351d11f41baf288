"""Keep secrets out of written tests.

Calls are captured and searched with decoys in place of the credentials, so that no literal can be made from
one. Where a test would hold a whole decoy, or another secret, it reads the variable instead.
"""

import ast
import dataclasses
import json
import os
import re

from headcheck.engine.runner import Runner
from headcheck.gate.writing.drafts import Draft
from headcheck.support.redaction import Secrets

_LITERAL = re.compile(r"""(?<![\w'"])b?('(\\.|[^'\\])*'|"(\\.|[^"\\])*")""")


def with_decoys(runner: Runner, decoys: dict[str, str]) -> Runner:
    """A runner whose runs meet these values, in the environment and in `.env` files."""
    replaced = {name: value for name, value in decoys.items() if name in os.environ}
    variables = (*runner.environment.variables, *replaced.items(), ("HEADCHECK_DECOYS", json.dumps(decoys)))
    preload = ("headcheck.gate.writing.decoys", *runner.environment.preload)
    environment = dataclasses.replace(runner.environment, variables=variables, preload=preload)
    return dataclasses.replace(runner, environment=environment)


def _reading(literal: str, secrets: Secrets) -> str:
    """`'Bearer abc'` gives `('Bearer ' + os.environ['TOKEN'])`."""
    text = ast.literal_eval(literal)
    for name, value in sorted(secrets.values, key=lambda variable: -len(variable[1])):
        variable, secret = f"os.environ[{name!r}]", value
        if isinstance(text, bytes):
            variable, secret = f"{variable}.encode()", value.encode(errors="replace")  # type: ignore[assignment]
        before, found, after = text.partition(secret)
        if found:
            terms = [variable]
            if before:
                terms.insert(0, _reading(repr(before), secrets))
            if after:
                terms.append(_reading(repr(after), secrets))
            return variable if len(terms) == 1 else f"({' + '.join(terms)})"
    return literal


def without_secrets(draft: Draft, secrets: Secrets) -> Draft | None:
    """None if some of a secret would be left, as where the test has a part of it, or has it encoded."""
    lines = [_LITERAL.sub(lambda found: _reading(found[0], secrets), line) for line in draft.lines]
    texts = [found[1][1:-1] for line in lines for found in _LITERAL.finditer(line)]
    written = "\n".join([draft.name, draft.claim, *lines, "".join(texts)])
    if secrets.hide(written) != written:
        return None
    if lines == draft.lines:
        return draft
    return dataclasses.replace(draft, lines=lines, imports=[*draft.imports, "import os"])
