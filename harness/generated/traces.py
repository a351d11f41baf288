"""Which functions ran while a test killed a mutant, so that the kill can outlast a change to any other.

The survey's reach cannot say: a mutant may lead a test into code that it never reaches on the reference.
"""

import ast
import dataclasses
import marshal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from headcheck.engine.cache import digest
from headcheck.engine.compiling import parse, quiet_compile
from headcheck.engine.hunt import UNPROBED
from headcheck.engine.model import Executor, Job, Limits, Plan, Record
from headcheck.engine.reach import Function, is_jitted, is_preamble, outer_functions, probe
from headcheck.engine.runner import Runner, Variant


def _units(module: str, tree: ast.Module) -> Iterator[tuple[str, ast.Module | Function]]:
    """A module's functions, then the module, which stands for all that is not in a function's body."""
    seen: dict[str, int] = {}
    for function, owner in outer_functions(tree):
        name = f"{module}:{owner}.{function.name}"
        seen[name] = seen.get(name, 0) + 1
        if not is_jitted(function):
            yield f"{name}#{seen[name]}", function
    yield f"{module}:", tree


class Units:
    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules
        self.digests: dict[str, str] = {}
        for module, source in modules.items():
            for name, node in _units(module, parse(source)):
                self.digests[name] = digest(ast.dump(node))
                if isinstance(node, Function):
                    # Without being run, a function shows its signature, its docstring and if it yields.
                    yields = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
                    node.body = [ast.Expr(ast.Constant(f"{yields} {ast.get_docstring(node)}"))]
        self.names = list(self.digests)
        self._numbers = {name: number for number, name in enumerate(self.names)}

    def compiled(self, module: str, source: str) -> bytes:
        """With a probe where each unit begins."""
        tree = parse(source)
        for name, node in list(_units(module, tree)):
            start = next(
                (i for i, statement in enumerate(node.body) if not is_preamble(statement)), len(node.body)
            )
            marker = probe(self._numbers[name], getattr(node, "lineno", 1))
            node.body.insert(start, ast.fix_missing_locations(marker))
        return marshal.dumps(quiet_compile(tree, f"<{module}>"))

    @cached_property
    def reference(self) -> dict[str, bytes]:
        return {module: self.compiled(module, source) for module, source in self._modules.items()}


@dataclass
class _Probing:
    """An executor that runs the probed code in place of the plain."""

    inner: Executor
    compiled: Mapping[str, bytes]
    probes: int
    slots: int = 1

    def run(self, job: Job) -> Record:
        plan = dataclasses.replace(job.plan, probes=self.probes, trace=True)
        return self.inner.run(dataclasses.replace(job, plan=plan, compiled=self.compiled))

    def close(self) -> None:
        """The inner executor belongs to its maker."""


@dataclass(frozen=True)
class TracingRunner(Runner):
    """Notes the units that a selection's first test ran. Such a run, and its control, prove a kill."""

    tracing: bool = True
    _ran: dict[tuple[str, str], frozenset[str] | None] = field(default_factory=dict)

    @cached_property
    def units(self) -> Units:
        return Units(self.subject.modules)

    def run(self, variant: Variant, plan: Plan, limits: Limits | None = None) -> Record:
        if plan.probes or not (self.tracing and plan.select) or self.settings.guard:
            return super().run(variant, plan, limits)
        compiled = self.units.reference | {
            name: self.units.compiled(name, text) for name, text in variant.items()
        }
        executor = _Probing(self.executor, compiled, len(self.units.names))
        plain = Runner(executor, self.environment, self.suite, self.subject, self.settings, self.limits)
        record = plain.run(variant, plan, limits)
        first = next(iter(record.outcomes), None)
        if first and first.id == plan.select[0]:
            # Probes miss what another process does, what is read as text, and a run that is cut short.
            unseen = first.traits & UNPROBED
            clear = first.status == ("failed" if variant else "passed") and not unseen
            ran = frozenset(self.units.names[number] for number in first.reach | record.import_reach)
            key = digest(dict(variant)), first.id
            before = self._ran.get(key, frozenset())
            self._ran[key] = before | ran if clear and before is not None else None
        return record

    def ran(self, variant: Variant, killer: str) -> frozenset[str] | None:
        """The units on which the kill rests, or None if it may rest on anything."""
        mutated, control = (self._ran.get((digest(dict(which)), killer)) for which in (variant, {}))
        return None if mutated is None or control is None else mutated | control
