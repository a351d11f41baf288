"""The command line that a run gives pytest."""

import os
from pathlib import Path

from headcheck.engine.model import Plan, Suite, file_of, is_within

_UNUSED = ("stepwise", "faulthandler", "pastebin", "junitxml", "setuponly", "setupplan", "doctest")
_ONLY_HYPOTHESIS = (
    *("-p", "_hypothesis_pytestplugin", "-o", "required_plugins="),
    *(f"-pno:{plugin}" for plugin in _UNUSED),
)


def pytest_targets(suite: Suite, plan: Plan, root: Path) -> list[str]:
    """The files and folders to collect."""
    targets = suite.targets if plan.select is None else dict.fromkeys(map(file_of, plan.select))
    return [str(root / target) for target in targets if not is_within(target, plan.exclude)]


def pytest_arguments(suite: Suite, plan: Plan, root: Path, temp: Path, native: bool) -> list[str]:
    """Options and targets. Only a `native` run loads the plugins that are installed."""
    rootdir, ini = (
        os.path.normpath(root / suite.rootdir),
        root / suite.ini if suite.ini else temp.parent / "pytest.ini",
    )
    return [
        *(("-c", os.path.normpath(ini)) if native else ()),
        *("--rootdir", rootdir, "--confcutdir", rootdir, "--basetemp", str(temp / "pytest")),
        *("-o", "addopts=", "-o", f"cache_dir={temp / 'cache'}"),
        *(("-pno:headcheck",) if native else _ONLY_HYPOTHESIS),
        *suite.options,
        *("--capture=no", "--tb=no", "-qq", "--no-header", "--no-summary", "--maxfail=0"),
        f"--assert={'rewrite' if plan.explain else 'plain'}",
        *pytest_targets(suite, plan, root),
    ]
