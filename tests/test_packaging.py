"""The light distribution is the whole one, less its heavy dependencies. `tox -e installs` installs both."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
WHOLE, LIGHT = (
    tomllib.loads((ROOT / name / "pyproject.toml").read_text()) for name in (".", "packaging/gate")
)


def test_the_light_install_has_the_same_bounds_and_nothing_heavy():
    whole, light = (set(project["project"]["dependencies"]) for project in (WHOLE, LIGHT))
    assert light < whole
    assert not {Requirement(line).name for line in light} & {"numpy", "safetensors", "torch"}
