import pytest

from headcheck.support.pytest_settings import INI_FILES, find_settings
from headcheck.support.trees import walk


def names(root, **options):
    return [path.relative_to(root).as_posix() for path in walk(root, **options)]


def lay(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_walk_is_ordered_and_leaves_out_what_tools_made(tmp_path):
    lay(
        tmp_path,
        "z.py",
        "b/x",
        "a/c/y",
        "a/z",
        "._z.py",
        ".git/HEAD",
        "env/pyvenv.cfg",
        "a/__pycache__/z.pyc",
    )
    assert names(tmp_path) == ["z.py", "a/z", "a/c/y", "b/x"]


def test_links_to_folders_are_not_followed(tmp_path):
    lay(tmp_path, "a/x", "b/y")
    (tmp_path / "a/to_b").symlink_to(tmp_path / "b")
    assert names(tmp_path) == ["a/x", "b/y"]


@pytest.mark.parametrize("first", range(len(INI_FILES)))
def test_settings_come_from_the_file_that_pytest_takes(tmp_path, first, monkeypatch):
    if INI_FILES[first].endswith("pytest.toml") and pytest.version_tuple < (9,):
        pytest.skip("pytest reads this file from version 9")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    sections = {"pyproject.toml": "tool.pytest.ini_options", "setup.cfg": "tool:pytest"}
    for name in INI_FILES[first:]:
        value = f'["{name}"]' if name.endswith(".toml") else name
        (tmp_path / name).write_text(f"[{sections.get(name, 'pytest')}]\ntestpaths = {value}\n")
    config = pytest.Config.fromdictargs({}, [str(tmp_path), "--noconftest"])
    try:
        assert (
            find_settings([tmp_path]).words("testpaths") == config.getini("testpaths") == [INI_FILES[first]]
        )
    finally:
        config._ensure_unconfigure()
