"""The formats of a run's report. Each is a pure function from the JSON report to text."""

import re

_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """With escapes in place of the characters that steer a terminal or that XML forbids."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
