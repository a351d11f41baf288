"""What a run cannot reach. Each attempt is also made uncontained, where it must work."""

import py_compile
import socket
import subprocess

import pytest

REFUSED = ("PermissionError", "OSError")


def refused_only_inside(parent, code, names=None, **policy):
    inside = parent.run(code, names, **policy)
    assert inside.get("error") in REFUSED, inside
    outside = parent.run(code, names, protections=[])
    assert "error" not in outside, outside


@pytest.mark.parametrize(
    "code",
    [
        "open(other + '/answer.py').read()",
        "os.listdir(other)",
        "open(other + '/answer.py', 'a')",
        "open(other + '/new', 'w')",
        "os.truncate(other + '/answer.py', 0)",
        "os.unlink(other + '/answer.py')",
        "os.rename(other + '/answer.py', 'mine')",
        "os.link(other + '/answer.py', 'mine')",
        "os.symlink(other + '/answer.py', 'mine'); open('mine').read()",
        "open('/proc/self/root' + other + '/answer.py').read()",
        "os.listdir('..')",
        "os.listdir(os.path.expanduser('~'))",
        "import tempfile; tempfile.TemporaryFile(dir='/tmp')",
        "import tempfile; tempfile.TemporaryFile(dir='/dev/shm')",
    ],
)
def test_files_outside_the_private_folder(parent, code):
    refused_only_inside(parent, code, {"other": parent.folder({"answer.py": "x = 1"})})


def test_a_program_that_the_run_starts_is_held_too(parent):
    other = parent.folder({"answer": "42"})
    code = "import subprocess; value = subprocess.run(['cat', other], capture_output=True, text=True).stdout"
    assert parent.run(code, {"other": other / "answer"})["value"] == ""
    assert parent.run(code, {"other": other / "answer"}, readable=[other])["value"] == "42"


def test_hidden_files_on_the_import_path(parent):
    names = ["course/__init__.py", "course/blocks.py", "course/answer.py", "course/faults/one.toml", "top.py"]
    library = parent.folder(dict.fromkeys(names, "x = 1"))
    compiled = py_compile.compile(library / "course/answer.py")
    (library / "alias.py").symlink_to(library / "course/answer.py")
    parent.own(library)
    hidden = [library / "course/answer.py", library / "course/faults"]
    warm = f"import sys; sys.path.append({str(library)!r})"
    code = "import course.blocks, top; value = course.blocks.x + top.x"
    assert parent.run(code, warm=warm, hidden=hidden)["value"] == 2
    for path in (hidden[0], hidden[1] / "one.toml", compiled, library / "alias.py"):
        refused_only_inside(parent, "open(path, 'rb').read()", {"path": path}, hidden=hidden)
    refused_only_inside(parent, "open(path, 'a')", {"path": library / "top.py"}, hidden=hidden)


def test_hidden_parts_of_headcheck_itself(parent):
    from headcheck import impl, mutants

    hidden = [impl.__path__[0] + "/heads.py", mutants.__path__[0]]
    for path in (hidden[0], hidden[1] + "/heads/m01.toml"):
        refused_only_inside(parent, "open(path).read()", {"path": path}, hidden=hidden)
    assert "error" not in parent.run("open(path).read()", {"path": impl.__file__}, hidden=hidden)


def test_a_hidden_folder_may_hold_the_private_folder_and_python(parent):
    code = "import wave; Path('note').write_text('hi'); value = Path('note').read_text()"
    assert parent.run(code, hidden=["/"])["value"] == "hi"


@pytest.mark.parametrize(
    "code",
    [
        "os.chmod(path, 0o600)",
        "os.fchmod(os.open(path, os.O_RDONLY), 0o600)",
        "os.utime(path, (1, 1))",
        "os.chown(path, os.getuid(), os.getgid()); os.chmod(path, 0o400)",
    ],
)
def test_no_mark_is_left_on_a_readable_file(parent, code):
    path = parent.folder({"data": "x"}) / "data"

    def marks():
        return path.stat().st_mode, path.stat().st_mtime_ns

    before = marks(), path.stat().st_ctime_ns
    assert "error" not in parent.run(code, {"path": path}, readable=[path])
    assert (marks(), path.stat().st_ctime_ns) == before
    parent.run(code, {"path": path}, protections=[])
    assert marks() != before[0]


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_locks_pass_nothing_between_runs(parent, lock):
    import fcntl

    path = parent.folder({"data": "x"}) / "data"
    code = f"import fcntl; fcntl.{lock}(open(path), fcntl.LOCK_SH | fcntl.LOCK_NB)"
    with path.open("w") as held:
        getattr(fcntl, lock)(held, fcntl.LOCK_EX)
        assert "error" not in parent.run(code, {"path": path}, readable=[path])
        assert parent.run(code, {"path": path}, protections=[])["error"] == "BlockingIOError"


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_the_network(parent, family, kind):
    folder = parent.folder()
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else str(folder / "s"))
        if kind == "SOCK_STREAM":
            server.listen()
        parent.own(folder)
        address = repr(server.getsockname())
        refused_only_inside(parent, f"import socket as s; s.socket(s.{family}, s.{kind}).connect({address})")
        if (family, kind) == ("AF_UNIX", "SOCK_DGRAM"):
            code = f"import socket as s; s.socketpair(type=s.SOCK_DGRAM)[0].sendto(b'x', {address})"
            refused_only_inside(parent, code)


@pytest.mark.parametrize(
    "code",
    [
        "open(f'/proc/{pid}/environ').read()",
        "open(f'/proc/{pid}/cmdline').read()",
        "os.readlink(f'/proc/{pid}/cwd')",
        "os.kill(pid, 18)",
        "os.killpg(pid, 18)",
        "import resource; resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "os.sched_setaffinity(pid, os.sched_getaffinity(0))",
        "import fcntl; fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    ],
)
def test_another_process(parent, code):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={}, process_group=0, **parent.user) as other:
        refused_only_inside(parent, code, {"pid": other.pid})


@pytest.mark.parametrize(
    "call",
    [
        "made = c.shmget(0, 4096, 0o600); c.shmctl(made, 0, None) if made >= 0 else None",
        "made = c.msgget(0, 0o600); c.msgctl(made, 0, None) if made >= 0 else None",
        "made = c.semget(0, 1, 0o600); c.semctl(made, 0, 0) if made >= 0 else None",
        "made = c.memfd_create(b'x', 0)",
        "made = c.inotify_init()",
    ],
)
def test_kernel_objects_that_hold_state(parent, call):
    code = f"import ctypes; c = ctypes.CDLL(None); {call}; value = made"
    assert parent.run(code)["value"] == -1
    assert parent.run(code, protections=[])["value"] >= 0


def test_no_capabilities_even_after_exec(parent):
    code = """
        import subprocess
        own = open('/proc/self/status').read()
        started = subprocess.run(['cat', '/proc/self/status'], capture_output=True, text=True).stdout
        lines = (own + started).splitlines()
        value = [int(line.split()[1], 16) for line in lines if line.startswith(('CapEff', 'CapPrm'))]
    """
    assert parent.run(code, protections=["system"])["value"] == [0, 0, 0, 0]


def test_truncation_is_refused_where_landlock_is_too_old_to_see_it(parent):
    path = parent.folder({"data": "x"}) / "data"
    old = "import py_landlock as l; l.real, l.get_abi_version = l.get_abi_version, lambda: 2"
    restore = "import py_landlock as l; l.get_abi_version = l.real"
    for code in ("os.truncate(path, 0)", "os.open(path, os.O_RDONLY | os.O_TRUNC)"):
        outcome = parent.run(code, {"path": path}, warm=old, before_fork=restore, readable=[path])
        assert outcome["error"] in REFUSED
    assert path.read_text() == "x"
