"""tox does more on a CI service than at a desk, and the project's settings must hold in both."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("service", ["CI", "GITHUB_ACTIONS"])
def test_every_environment_sets_up_on_a_ci_service(service, tmp_path):
    command = [sys.executable, "-m", "tox", "run", "-e", "ALL", "--notest", "--workdir", str(tmp_path)]
    # An outer tox has set this already; here it must come from tox.ini.
    variables = {name: value for name, value in os.environ.items() if name != "VIRTUALENV_NO_SEED"}
    done = subprocess.run(
        command, cwd=ROOT, env=variables | {service: "true"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "lint").is_dir() and (tmp_path / "full").is_dir()
