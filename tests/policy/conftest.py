import json

import jsonschema
import numpy as np
import pytest

from headcheck.cli import main
from headcheck.support.schema import schema


@pytest.fixture
def policy(capsys, tmp_path):
    """Run an action. Gives its exit code, what it printed, and its report, checked against the schema."""

    def run(action, *arguments):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        code = main(["policy", action, "--json", str(path), *map(str, arguments)])
        out, err = capsys.readouterr()
        report = json.loads(path.read_text()) if path.exists() else None
        if report:
            jsonschema.validate(report, schema(f"policy-{action}"))
        return code, out + err, report

    return run


@pytest.fixture
def write_head(tmp_path):
    """Write a head that looks like a fitted one, with any of its keys replaced."""

    def write(size=16, **changes):
        w = 2 * np.random.default_rng(0).standard_normal(size)
        head = {
            "embedding_model": "example",
            "dim": size,
            "classes": ["allow", "refuse"],
            "W": [[0.0] * size, w.tolist()],
            "b": [0.0, -0.7],
            "threshold": 0.8,
        }
        path = tmp_path / "my head.json"
        path.write_text(json.dumps(head | changes))
        return path

    return write
