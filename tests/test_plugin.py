"""Under plain pytest the plugin serves a student, and changes nothing for any other project."""

import subprocess
import sys

import pytest

UNRELATED = {
    "encoder/model.py": "X = 1",
    "heads.py": "def pool(): ...\ndef predict(): ...",
    "test_it.py": """
import importlib.util, sys
import pytest

def test_a_namespace_package_is_the_projects():
    from encoder.model import X
    assert X == 1

def test_a_module_is_loaded_as_ever():
    import heads
    assert type(heads.__loader__).__name__ == "SourceFileLoader" and not hasattr(heads, "PCG32")

def test_a_missing_module_stays_missing():
    assert importlib.util.find_spec("tabular") is None
    with pytest.raises(ImportError):
        from surgery import scalpel

def test_nothing_heavy_is_imported():
    assert "torch" not in sys.modules
""",
}
STUDENT = {
    "surgery.py": "def freeze(): ...\ndef audit(): ...\ndef new_head(): ...",
    "heads/notes.txt": "",
    "test_it.py": """
import heads as h
import surgery

def test_the_reference_and_the_blocks():
    assert "mean" in h.POOLS and surgery.PCG32 and surgery.freeze() is None
""",
}


@pytest.mark.parametrize(
    ("files", "bound"),
    [(UNRELATED, []), (STUDENT, ["`import heads` was the reference", "`import surgery` was "])],
    ids=["unrelated", "student"],
)
def test_only_an_assignments_import_is_answered(tmp_path, files, bound):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    said = [line.removeprefix("headcheck: ") for line in done.stdout.splitlines() if "headcheck: " in line]
    assert len(said) == len(bound) and all(map(str.startswith, said, bound))
