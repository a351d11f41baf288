"""A site is `certain` only if the mutant cannot differ before one of its probes is reached."""

import builtins
import marshal

import pytest

from headcheck.engine.model import FLAGS, Edit, Flags, Mutant
from headcheck.engine.reach import Probes

SOURCE = '''"""A module."""
from __future__ import annotations
LIMIT = 3

class Box:
    def size(self, n, scale=1):
        """The size."""
        if n > LIMIT:
            total = n
            return total * scale
        elif n < 0:
            raise ValueError(n)
        return 0

def numbers():
    if LIMIT < 0:
        yield 1
'''


def site(old, new):
    start = SOURCE.index(old)
    probes = Probes({"m": SOURCE})
    return probes, probes.site(Mutant("id", "m", (Edit(start, start + len(old), new),)))


def reached(probes, n, monkeypatch):
    flags, module = Flags(), {}
    monkeypatch.setattr(builtins, FLAGS, flags, raising=False)
    exec(marshal.loads(probes.at_statements(False)["m"]), module)
    assert (module["__doc__"], module["Box"].size.__doc__) == ("A module.", "The size.")
    module["Box"]().size(n)
    return set(flags())


@pytest.mark.parametrize(
    ("old", "new", "reaching"),
    [
        ("total * scale", "total / scale", {5}),
        ("n > LIMIT", "n >= LIMIT", {0, 5}),
        ("n < 0", "n <= 0", {0}),
        ("return 0", "return 1", {0}),
        ("raise ValueError(n)", "pass", set()),
        ("raise ValueError(n)", "raise ValueError(n)\n        n += 1", {0}),
    ],
)
def test_a_change_in_a_body_is_gated_by_its_statement(old, new, reaching, monkeypatch):
    probes, found = site(old, new)
    assert (found.certain, found.names) == (True, ("size", "Box"))
    assert {n for n in (0, 5) if reached(probes, n, monkeypatch) & found.probes} == reaching


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT = 3", "LIMIT = 4"),
        ("scale=1", "scale=2"),
        ("total = n", "LIMIT = n"),  # now a local, so the line above it fails
        ("yield 1", "pass"),  # no longer a generator
        ("The size.", "Another."),
        ("return 0", "return 0\n    size = None"),
        ("return 0", "return ("),
    ],
)
def test_a_change_felt_without_reaching_it_is_never_certain(old, new):
    assert not site(old, new)[1].certain


def test_a_change_in_jitted_code_suggests_the_tests_of_its_callers():
    kernels = "@jit\ndef inner(x):\n    return x + 1\n\n@jit\ndef kernel(x):\n    return inner(x)\n"
    host = "def launch():\n    return kernels.kernel(0)\n\ndef other():\n    return 2\n"
    probes = Probes({"kernels": kernels, "host": host})

    def changed(module, at):
        return probes.site(Mutant("id", module, (Edit(at, at + 1, "3"),)))

    jitted = changed("kernels", kernels.index("1"))
    assert jitted.probes == changed("host", host.index("0")).probes != frozenset()
    assert not jitted.certain


def test_code_under_torch_compile_reports_its_probes_on_every_call(monkeypatch):
    import torch

    probes, flags, module = (
        Probes({"m": "def double(x):\n    return 2 * x\n"}),
        Flags(),
        {"__name__": __name__},
    )
    monkeypatch.setattr(builtins, FLAGS, flags, raising=False)
    exec(marshal.loads(probes.at_statements(False)["m"]), module)
    compiled = torch.compile(module["double"], fullgraph=True, backend="eager")
    assert flags() == [0]
    for _ in range(2):
        assert compiled(torch.ones(1)) == 2 and flags() == [1]
