"""Machines that lack something: Landlock's first version, gVisor and WSL2."""

import errno

import pytest

from headcheck import sandbox
from headcheck.sandbox import advice

# A ruleset without the later rights is enforced as the first version enforces it.
FIRST_VERSION = """
import posix, py_landlock
from headcheck import sandbox
from headcheck.sandbox import linux
py_landlock.get_abi_version = lambda: 1
linux._plan.cache_clear()
sandbox.enter(sandbox.Policy(protections=frozenset({"files"})), Path.cwd())
"""


def under_the_first_version(parent, code, **options):
    return parent.run(FIRST_VERSION + code, protections=[], **options)


def test_files_move_between_folders_as_on_a_new_kernel(parent):
    private = parent.folder({"a/one": "1", "a/tree/two": "2", "a/three": "3", "b/one": "old", "b/full/x": ""})
    code = """
def failure(action, *paths):
    try: action(*paths)
    except OSError as error: return error.errno
kernel = failure(posix.rename, "a/one", "b/one")
Path("a/one").replace("b/one")
onto_a_full_folder = failure(os.rename, "a/tree", "b/full")
os.rename("a/tree", "b/tree")
os.link("a/three", "b/three")
value = [kernel, onto_a_full_folder]
value += [failure(os.rename, "a/none", "b/none"), failure(os.link, "a/three", "b/one")]
"""
    found = under_the_first_version(parent, code, private=private)
    assert found.get("value") == [errno.EXDEV, errno.ENOTEMPTY, errno.ENOENT, errno.EEXIST], found
    files = {
        path.relative_to(private).as_posix(): path.read_text()
        for path in private.rglob("*")
        if path.is_file()
    }
    assert files == {"a/three": "3", "b/one": "1", "b/tree/two": "2", "b/three": "3", "b/full/x": ""}


def test_nothing_moves_in_from_outside(parent):
    outside, private = parent.folder({"secret": "x"}), parent.folder()
    found = under_the_first_version(
        parent, f"os.rename({str(outside / 'secret')!r}, 'mine')", private=private
    )
    assert "value" not in found and (outside / "secret").exists() and not any(private.iterdir())


@pytest.mark.parametrize(
    ("name", "number", "release", "said"),
    [
        ("files", errno.ENOSYS, "4.4.0", "gVisor"),
        ("processes", errno.EINVAL, "4.19.0-gvisor", "gVisor"),
        ("processes", errno.EBUSY, "5.15.167.4-microsoft-standard-WSL2", "networkingMode=nat"),
        ("processes", errno.EBUSY, "6.8.0", "another program"),
        ("files", errno.ENOSYS, "5.10.0-28-amd64", "Linux 5.13 or newer"),
        ("files", errno.EOPNOTSUPP, "6.1.0", "lsm="),
        ("network", None, "6.1.0", "libseccomp"),
    ],
)
def test_the_advice_fits_the_machine(name, number, release, said):
    sentence = sandbox.cure([sandbox.Protection(name, False, "", advice(name, number, release))] * 2)
    assert sentence.lower().count(said.lower()) == 1 and ("5.13" in sentence) == ("5.13" in said)


@pytest.mark.parametrize(
    ("action", "said"),
    [
        ("open('../beside', 'w')", "write only in its own"),
        ("socket.socket()", "no network"),
        ("bytearray(2**33)", "MiB of memory"),
        ("raise PermissionError('mine')", None),
        ("open('missing')", None),
    ],
)
def test_a_refusal_is_recognised(parent, action, said):
    code = f"""
        import socket
        from headcheck.sandbox.refusals import explain
        try:
            try: {action}
            except Exception as inner: raise RuntimeError from inner
        except RuntimeError as error: value = [explain(error)]
    """
    [found] = parent.run(code)["value"]
    assert said in found if said else found is None
