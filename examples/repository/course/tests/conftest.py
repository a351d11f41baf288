import json
from pathlib import Path

import pytest


@pytest.fixture
def snapshot(request):
    return json.loads(Path("tests/_snapshots", f"{request.node.name}.json").read_text())
