"""Which functions ran while a test killed a mutant, so that the kill can outlast a change to any other.

The survey's reach cannot say: a mutant may lead a test into code that it never reaches on the reference.
"""

import ast
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from headcheck.engine.cache import digest
from headcheck.engine.compiling import parse
from headcheck.engine.hunt import UNPROBED
from headcheck.engine.model import Limits, Plan, Record
from headcheck.engine.reach import Function, units
from headcheck.engine.runner import Runner, Variant


class Units:
    def __init__(self, modules: Mapping[str, str]) -> None:
        self.digests: dict[str, str] = {}
        for module, source in modules.items():
            for name, node in units(module, parse(source)):
                self.digests[name] = digest(ast.dump(node))
                if isinstance(node, Function):
                    # Without being run, a function shows its signature, its docstring and if it yields.
                    yields = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
                    node.body = [ast.Expr(ast.Constant(f"{yields} {ast.get_docstring(node)}"))]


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
        record = super().run(variant, dataclasses.replace(plan, probes="functions", trace=True), limits)
        first = next(iter(record.outcomes), None)
        if first and first.id == plan.select[0]:
            # Probes miss what another process does, what is read as text, and a run that is cut short.
            unseen = first.traits & UNPROBED
            clear = first.status == ("failed" if variant else "passed") and not unseen
            ran = frozenset(self.probes.units[number] for number in first.reach | record.import_reach)
            key = digest(dict(variant)), first.id
            before = self._ran.get(key, frozenset())
            self._ran[key] = before | ran if clear and before is not None else None
        return record

    def ran(self, variant: Variant, killer: str) -> frozenset[str] | None:
        """The units on which the kill rests, or None if it may rest on anything."""
        mutated, control = (self._ran.get((digest(dict(which)), killer)) for which in (variant, {}))
        return None if mutated is None or control is None else mutated | control
