"""Under plain pytest, the properties get their profile and a fixed seed, as under `headcheck verify`."""

import pytest
from hypothesis import settings

from headcheck.properties.profiles import PROFILES


def pytest_configure(config: pytest.Config) -> None:
    examples = PROFILES[config.getoption("headcheck_profile", None) or "default"]
    seeded = config.getoption("hypothesis_seed", None) is not None
    profile = settings(max_examples=examples, derandomize=not seeded, database=None, deadline=None)
    settings.register_profile("headcheck", profile)
    settings.load_profile("headcheck")
