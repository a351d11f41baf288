"""A workspace is the like of a repository, and a program that runs there changes nothing of the user's."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from headcheck.engine import mirror as mirroring
from headcheck.engine.isolated import run_isolated
from headcheck.engine.mirror import mirror
from headcheck.engine.workspace import Workspace
from headcheck.sandbox import borrowing, hooks, ledger
from headcheck.sandbox.ledger import Action, Effect, Rules
from headcheck.sandbox.monitor import Monitor

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text))


def contents(folder):
    """What a program would find there, through links too."""
    found = {}
    for place, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name not in (".git", "__pycache__")]
        paths = [Path(place, name) for name in folders + files]
        found |= {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in paths}
    return found


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A package of a monorepo, in which a file of 1,000 bytes or a folder of four files is large."""
    monkeypatch.setattr(mirroring, "LARGE_FILE_BYTES", 999)
    monkeypatch.setattr(borrowing, "CHEAP_FILE_BYTES", 999)
    monkeypatch.setattr(borrowing, "CHEAP_ENTRIES", 3)
    root = tmp_path / "code" / "repository" / "packages" / "one"
    many = {f"data/{number}.txt": str(number) for number in range(4)}
    write(root, {"a.py": "a", "large.bin": "x" * 1000, ".gitignore": "data\n.env", ".env": "A=1"} | many)
    write(root, {"../two/b.py": "b", "../../conftest.py": "", "../../../beside/c.txt": "c"})
    (root / "empty").mkdir()
    for name, target in {"alias": "a.py", "broken": "nowhere", "whole": root / "a.py"}.items():
        (root / name).symlink_to(target)
    subprocess.run(["git", "init", "-q", root.parents[1]], check=True)
    monkeypatch.chdir(root)
    return root


def test_the_copy_reads_as_the_repository_does_and_only_what_is_cheap_is_copied(project, tmp_path):
    tree, space = mirror(project), Workspace(tmp_path / "space")
    space.lay_out(tree, {})
    assert contents(space.root.parents[2]) == contents(project.parents[2])
    assert set(tree.files) == {"a.py", ".gitignore"}
    links = {path.name: path.readlink() for path in space.root.iterdir() if path.is_symlink()}
    assert links == {"alias": Path("a.py"), "whole": Path("a.py"), "broken": Path("nowhere")} | {
        name: project / name for name in ("large.bin", "data")
    }
    top = subprocess.check_output(["git", "rev-parse", "--show-toplevel"], cwd=space.start, text=True)
    assert Path(top.strip()) == space.root.parents[1] != project.parents[1]


@pytest.mark.parametrize("checkout", ["clone", "worktree"])
def test_git_sees_the_history_and_changes_none_of_it(tmp_path, checkout):
    def git(folder, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=0"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()

    write(root := tmp_path / "a/b/first", {"a.py": ""})
    for command in (
        "init -q",
        "add .",
        "commit -qm one",
        "tag v1",
        "remote add origin https://host.invalid/a",
    ):
        git(root, *command.split())
    if checkout == "worktree":
        git(root, "worktree", "add", "-q", root := root.with_name("second"))
    history = tmp_path / "a/b/first/.git"
    before = {path: path.read_bytes() for path in history.rglob("*") if path.is_file()}
    (space := Workspace(tmp_path / "space")).lay_out(mirror(root), {})
    assert git(space.root, "describe", "--tags", "--dirty") == "v1"
    assert git(space.root, "remote", "get-url", "--push", "origin").startswith("refused")
    for command in ("commit -qm two --allow-empty", "tag -d v1", "gc -q --prune=now"):
        git(space.root, *command.split())
    assert {path: path.read_bytes() for path in history.rglob("*") if path.is_file()} == before


def test_what_was_moved_and_is_too_large_to_save_is_not_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_FILE_BYTES", 3)
    write(tmp_path, {"home/data/large": "large", "runs/0/private/suite/a.py": ""})
    old, new = (str(tmp_path / "home" / name) for name in ("data", "aside"))
    monitor = Monitor(tmp_path / "runs/0")
    monitor.ledger.begin(Rules(allowance=frozenset({Effect(Action.REMOVE, old), Effect(Action.CREATE, new)})))
    assert monitor.may_rename(old, new)
    Path(old).rename(new)
    monitor.ledger.end()
    assert Path(new, "large").exists()


def test_what_would_fail_by_itself_and_what_a_compiler_does_are_not_refused(tmp_path):
    write(home := tmp_path / "home", {"full/file": "", ".triton/cache/old/kernel": ""})
    (folder := tmp_path / "runs/0").mkdir(parents=True)
    (monitor := Monitor(folder)).ledger.begin(Rules())
    assert monitor.may_remove(f"{home}/full") and monitor.may_remove(f"{home}/absent")
    assert monitor.may_open(f"{home}/full", os.O_WRONLY) and monitor.may_open(f"{home}/no/file", os.O_CREAT)
    draft = f"{home}/.triton/cache/old/draft"
    assert monitor.may_open(draft, os.O_CREAT)
    Path(draft).touch()
    assert monitor.may_rename(draft, f"{home}/.triton/cache/old/kernel")
    assert not monitor.may_remove(f"{home}/.triton/cache/old/kernel")


def test_a_host_is_allowed_by_its_name_at_any_address(tmp_path):
    (monitor := Monitor(tmp_path)).ledger.begin(
        Rules(allowance=frozenset({Effect(Action.CONNECT, "a.test:443")}))
    )
    for address in ("203.0.113.1 a.test", "203.0.113.2 b.test"):
        monitor.ledger.note(Action.RESOLVED, address)
    answers = [
        monitor.may_connect(*at) for at in [("203.0.113.1", 443), ("203.0.113.1", 80), ("203.0.113.2", 443)]
    ]
    refused = [target for action, target in monitor.ledger.end() if action is Action.REFUSED]
    assert (answers, refused) == ([True, False, False], ["connect to a.test:80", "connect to b.test:443"])


def test_data_past_the_budget_is_borrowed_and_code_never_is(project, monkeypatch):
    monkeypatch.setattr(mirroring, "DATA_FILES", 2)
    write(project, {"x.txt": "", "y.txt": "", "z.py": ""})
    tree = mirror(project)
    assert set(tree.files) == {".gitignore", "a.py", "x.txt", "z.py"} and "y.txt" in tree.borrowed
    assert {"y.txt", "large.bin"} < set(mirror(project, carry_data=True).files)


def test_what_is_omitted_never_shows_through_and_an_overlay_never_writes_through(project, tmp_path):
    before, space = contents(project), Workspace(tmp_path / "space")
    space.lay_out(mirror(project, omit=["a.py", "data/1.txt"], surroundings=False), {"large.bin": b"mine"})
    assert {"a.py", "data/1.txt"}.isdisjoint(found := contents(space.root))
    assert (found["large.bin"], found["data/2.txt"]) == ("mine", "2") and not (space.root / "../two").exists()
    space.lay_out(mirror(project), {"data/1.txt": b"mine"})
    assert contents(space.root)["data/1.txt"] == "mine" and contents(project) == before


def test_what_a_run_did_to_the_copy_is_taken_back(project, tmp_path):
    tree, space = mirror(project), Workspace(tmp_path / "space")
    space.lay_out(tree, {"a.py": b"mutant"}, reuse=True)
    for name in ("alias", ".env", "large.bin", "data"):
        (space.root / name).unlink()
    write(space.root, {"data/new": "", ".gitignore": "", "empty/new": "", "__pycache__/kernel.nbi": ""})
    assert not space.is_intact(tree)
    space.lay_out(tree, {}, reuse=True)
    assert contents(space.root) == contents(project) and space.is_intact(tree)
    assert not (space.root / "__pycache__/kernel.nbi").exists()


SCRIPT = """
    import ctypes, os, shutil, socket, sqlite3, sys
    from pathlib import Path
    out = Path(sys.argv[1])
    Path("large.bin").write_text("small")
    Path("data/0.txt").unlink()
    (out / "run" / "1").mkdir(parents=True)
    (out / "run" / "1" / "part").write_text("new")
    (out / "run" / "1" / "part").replace(out / "run" / "last")
    with open(out / "log.txt", "a") as log:
        log.write(" more")
    shutil.rmtree(out / "old")
    (out / "old").mkdir()
    sqlite3.connect(out / "runs.db").execute("create table runs (n)")
    if sys.argv[2] == "supervisor":
        libc = ctypes.CDLL(None)
        libc.write(libc.creat(bytes(out / "run" / "last"), 0o644), b"new", 3)
        assert libc.unlink(bytes(out / "best.pt")) == 0
    else:
        (out / "best.pt").unlink()
    print(sorted(str(path.relative_to(out)) for path in out.rglob("*")))
    print((out / "log.txt").read_text(), (out / "run" / "last").read_text())
"""


@pytest.mark.parametrize("guard", ["supervisor", "python"])
def test_a_program_finds_its_own_writes_and_the_user_finds_none(project, tmp_path, guard):
    if guard == "supervisor" and not hooks.can_supervise():
        pytest.skip("needs seccomp")
    write(out := tmp_path / "out", {"log.txt": "first", "old/model.pt": "old", "best.pt": "best"})
    write(project, {"train.py": SCRIPT})
    before, variables = contents(tmp_path), {"HEADCHECK_GUARD": guard}
    with run_isolated(mirror(project), "train", [str(out), guard], seconds=60, variables=variables) as run:
        listing = ["log.txt", "old", "run", "run/1", "run/last", "runs.db"]
        assert (run.code, run.refused, run.output) == (0, (), f"{listing}\nfirst more new\n")
        assert (run.space.root / "large.bin").read_text() == "small"
    assert contents(tmp_path) == before and not run.space.folder.exists()


def test_a_program_in_place_has_its_files_put_back_and_is_stopped_in_time(project):
    write(project, {"train.py": "import os, time\nos.remove('a.py')\nopen('new', 'w')\ntime.sleep(50)"})
    before = contents(project)
    with run_isolated(mirror(project), "train", seconds=1.5, in_place=True) as run:
        assert (run.stopped, run.output) == ("did not finish in 1.5 s", "")
    assert contents(project) == before


@pytest.mark.full
@pytest.mark.parametrize("guard", ["supervisor", "python"])
def test_checkpoints_are_redirected_too(project, tmp_path, guard):
    script = """
        import sys, torch, safetensors.torch as safe
        for save, load in ((torch.save, torch.load), (safe.save_file, safe.load_file)):
            save({"w": torch.ones(1)}, sys.argv[1])
            print(load(sys.argv[1])["w"].item())
    """
    write(project, {"train.py": script, "../../../../best.pt": "best"})
    arguments, variables = [str(tmp_path / "best.pt")], {"HEADCHECK_GUARD": guard}
    with run_isolated(mirror(project), "train", arguments, seconds=60, variables=variables) as run:
        assert run.output == "1.0\n1.0\n"
    assert (tmp_path / "best.pt").read_text() == "best"
