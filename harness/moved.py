"""Keep the import paths of earlier releases working: each gives the module that now does its job."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Old path to new, both under `headcheck`. A package takes its modules with it; None is an emptied package.
MOVED: dict[str, str | None] = {
    "assignment": "course.assignment",
    "assignment_file": "course.assignment_file",
    "auditing.checks.reading": "auditing.checks.pooling",
    "auditing.checks.training": "auditing.checks.gradients",
    "auditing.formats": None,
    "auditing.formats.junit": "auditing.view",
    "auditing.formats.markdown": "auditing.view",
    "auditing.formats.terminal": "auditing.view",
    "auditing.formats.wording": "auditing.view",
    "auditing.portable.probes": "auditing.portable.measurements",
    "check": "course.check",
    "commands": "cli",
    "comparing": "recipes.comparing",
    "engine.baseline": "engine.validation",
    "comparing.terminal": "recipes.comparing.view",
    "engine.child.headstart": "engine.child.pytest_internals",
    "engine.child.primer": "engine.child.parenting",
    "engine.child.shortcuts": "engine.child.pytest_internals",
    "errors": "support.errors",
    "examples": "support.examples",
    "extras": "support.extras",
    "files": "support.files",
    "finetuning": "recipes.finetuning",
    "generated.inputs": "engine.caching.stamps",
    "generated.journal": "engine.caching.journal",
    "generated.traces": "engine.caching.observed",
    "generated.reports": None,
    "generated.reports.github": "generated.github",
    "generated.reports.junit": "generated.view",
    "generated.reports.page": "generated.view",
    "generated.reports.stryker": "generated.stryker",
    "generated.reports.text": "generated.view",
    "finetuning.wording": "recipes.finetuning.view",
    "grading.arrange": "course.handin.names",
    "grading.page_template": "grading.page",
    "hub": "support.hub",
    "mutate": "course.mutate",
    "names": "support.names",
    "options": "course.options",
    "patches": "course.patches",
    "policy": "recipes.policy",
    "policy.probes": "recipes.policy.vectors",
    "policy.terminal": "recipes.policy.view",
    "progress": "support.progress",
    "records": "support.records",
    "report": None,
    "report.documents": "course.documents",
    "report.markup": "support.reporting.markup",
    "report.terminal": "course.view",
    "sandbox.probe": "sandbox.trial",
    "schema": "support.schema",
    "screening": "course.screening",
    "snapshot": "course.snapshot",
    "soundness": "course.soundness",
    "stubs": "course.stubs",
    "verify": "course.verify",
    "witness": "course.witness",
}


class MovedFinder:
    """An import hook that answers an old path with the new module itself, so that no class exists twice."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "headcheck":
            return None
        moved = old
        while moved and moved not in MOVED:
            moved = moved.rpartition(".")[0]
        if not moved:
            return None
        if (new := MOVED[moved]) is None:
            return ModuleSpec(name, None, is_package=True) if moved == old else None
        return ModuleSpec(name, self, loader_state=f"headcheck.{new}{old[len(moved) :]}")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
