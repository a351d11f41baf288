"""Past runs: one JSON file for each kind of hardware."""

import json
import os
import platform
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import torch

FORMAT = 1


def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    about = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    # A virtual machine gives many generations one name, so the family and model numbers go with it.
    fields = [re.search(rf"^{key}\s*: (.+)", about, re.M) for key in ("model name", "cpu family", "model")]
    name = " ".join(field[1] for field in fields if field) or platform.processor() or platform.machine()
    return f"{name}, threads: {torch.get_num_threads()}"


def file_for(folder, device):
    return folder / f"{device}-{re.sub('[^a-z0-9]+', '-', hardware(device).lower()).strip('-')}.json"


def read(path):
    """The runs so far. A file that is not ours to extend is refused, and left as it is."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT and isinstance(stored["runs"], list):
            return stored["runs"]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(
        f"{path} is not a pooling history of format {FORMAT}: move it away, or name another folder"
    )


def _commit():
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(
            command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def append(path, device, results, skipped):
    """Add a run, and return them all."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    run = {
        "time": now,
        "commit": _commit(),
        "torch": torch.__version__,
        "skipped": skipped,
        "results": results,
    }
    runs = [*read(path), run]
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps({"format": FORMAT, "hardware": hardware(device), "runs": runs}) + "\n")
    draft.replace(path)
    return runs
