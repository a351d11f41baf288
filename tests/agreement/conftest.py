import contextlib
import sys

import pytest

from .lab import Lab


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the projects use Linux's processes and C library")
    with contextlib.closing(Lab(tmp_path_factory.mktemp("lab"))) as lab:
        yield lab
