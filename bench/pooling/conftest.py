from importlib.util import find_spec
from pathlib import Path

import pytest

from ..checkout import load

load()


def pytest_addoption(parser):
    default = Path(__file__).parents[2] / ".benchmarks" / "pooling"
    parser.addoption(
        "--pool-history", type=Path, default=default, metavar="DIR", help="for history and plots"
    )


@pytest.fixture(scope="module")
def results(request):
    """Collects the grid's results by device. At the end they join the history, which is drawn."""
    from . import contenders, history, plot

    folder, found = request.config.getoption("pool_history"), {"cpu": [], "cuda": []}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (*folder.glob("cpu-*.json"), *folder.glob("cuda-*.json")):
            history.read(path)
    except (OSError, ValueError) as error:
        pytest.exit(str(error), returncode=2)
    yield found
    for name, reason in contenders.missing().items():
        print(f"\nSkipped {name}: {reason}")
    for device in filter(found.get, found):
        path = history.file_for(folder, device)
        runs = history.append(path, device, found[device], contenders.missing())
        print(f"\nHistory: {path}")
        if find_spec("matplotlib"):
            plot.draw(path.with_suffix(".png"), history.hardware(device), runs)
            print(f"Plot: {path.with_suffix('.png')}")
        else:
            print("Skipped the plot: matplotlib is not installed")
