"""Build the light install from the folders that the whole one has."""

import tomllib
from pathlib import Path

from setuptools import setup

recipe = tomllib.loads(Path("../../pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
setup(
    package_dir={name: f"../../{folder}" for name, folder in recipe["package-dir"].items()},
    package_data={"": recipe["package-data"]["*"]},
)
