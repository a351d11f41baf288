"""Decide what a run may do outside its workspace, and note what it does there.

The kernel asks through `supervisor`, and where it cannot, Python does through `hooks`. A mutant is careless,
not hostile: nothing here stands up to code that sets out to get round it.
"""

# ruff: noqa: PTH100, PTH116, PTH118, PTH120 (each call of a run waits for this, and pathlib is slow)

import contextlib
import fnmatch
import functools
import ipaddress
import os
import pickle
import re
from os import R_OK, W_OK, access, lstat, stat  # bound now, so that a test's mocks are not called from here
from os.path import abspath, dirname, join, realpath, samestat, split
from pathlib import Path
from stat import S_ISDIR
from typing import Any

import psutil

from headcheck.sandbox.borrowing import entries_of, make_private
from headcheck.sandbox.ledger import CHANGES, Action, Effect, Ledger, Rules
from headcheck.support.trees import is_inside

MAX_REFUSALS = 20  # that are noted for one run
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Writing to these leaves nothing behind: devices, a GPU, a process's own settings, a file with no name.
_TRANSIENT = re.compile(
    r"/dev/(null|zero|full|u?random|tty|ptmx|pts/|fd/|nvidia|dri/|kfd|accel|dxg|infiniband/|dtracehelper)"
    r"|/proc/\d+/|.* \(deleted\)$|\\\\\.\\"
)
# A mutant's code has another hash than the original's, so a compiler stores it where nothing else has.
_COMPILER_CACHE = re.compile(
    r"[\\/](__pycache__|\.triton|\.nv|\.cupy|torch_extensions|torchinductor_\w+|torch[\\/]kernels)([\\/]|$)"
)
_CACHE_VARIABLES = (
    *("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "PYTORCH_KERNEL_CACHE_PATH"),
)
_NAME_SERVICES = re.compile(r"/run/(nscd|systemd/resolve|systemd/userdb|avahi-daemon)/|/var/lib/sss/|mDNS")
_SHARED_MEMORY, _DNS_PORT = "/dev/shm", 53


def _real(path: str, follow: bool) -> str:
    folder, name = split(path.rstrip(os.sep))
    return realpath(path) if follow or name in ("", ".", "..") else join(realpath(folder), name)


def _is_folder(path: str, follow: bool) -> bool | None:
    """None if there is nothing there."""
    try:
        return S_ISDIR((stat if follow else lstat)(path).st_mode)
    except (OSError, ValueError):
        return None


@functools.cache
def _own_addresses() -> frozenset[str]:
    return frozenset(
        each.address.partition("%")[0] for card in psutil.net_if_addrs().values() for each in card
    )


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host in ("", "localhost")
    return address.is_loopback or address.is_unspecified or str(address) in _own_addresses()


def services() -> frozenset[str]:
    """The local ports and socket names that are in use, as `Monitor` names them."""
    try:
        found, unseen = psutil.net_connections("all"), range(0)
    except psutil.AccessDenied:  # macOS shows a user only their own, so every fixed port counts
        found, unseen = [], range(2**15)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += process.net_connections("all")  # type: ignore[arg-type]
    places: list[Any] = [each.laddr for each in found if each.laddr and not each.raddr]
    names = (place if isinstance(place, str) else f"localhost:{place[1]}" for place in places)
    return frozenset([*names, *(f"localhost:{port}" for port in unseen)])


class Monitor:
    """Answers for the runs of one workspace, each under the rules that the ledger then holds."""

    def __init__(self, folder: Path) -> None:
        self.ledger, self._folder = Ledger(folder), str(folder)
        self._private, self._tree = str(folder / "private"), str(folder / "private" / "suite")
        self._ours = (self._private, str(folder / "orders"), str(folder / "site"))
        self._caches = [realpath(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
        self._written = b""
        self._linked: set[str] = set()  # kept between runs, as a fixture's link is
        self._begin(Rules())

    def _begin(self, rules: Rules) -> None:
        self._rules, self._offset, self._refusals = rules, 0, 0
        self._done: set[Effect] = set()
        self._names: dict[str, str] = {}  # of addresses
        self._changed = {target for action, target in rules.allowance if action in CHANGES}
        self._homes = {dirname(target) for action, target in rules.allowance if action is Action.CREATE}

    def rules(self) -> Rules:
        """Those of the present run. What its other processes have noted is taken in too."""
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # the judge is between runs
            if (written := self.ledger.rules.read_bytes()) != self._written:
                self._begin(pickle.loads(written))
                self._written = written
            effects, self._offset = self.ledger.read(self._offset)
            self._done.update(effects)
            self._linked.update(target for action, target in effects if action is Action.LINKED)
            self._names |= dict(e.target.split(" ", 1) for e in effects if e.action is Action.RESOLVED)
        return self._rules

    def _note(self, action: Action, target: str) -> None:
        if Effect(action, target) not in self._done:
            self._done.add(Effect(action, target))
            self.ledger.note(action, target)

    def refuse(self, action: Action, target: str) -> bool:
        """Note a refusal, and return False."""
        if self._refusals < MAX_REFUSALS:
            self._refusals += 1
            self._note(Action.REFUSED, f"{action} {target}")
        return False

    def _user_allows(self, target: str) -> bool:
        return any(is_inside(target, each) or fnmatch.fnmatch(target, each) for each in self._rules.allow)

    def may(self, action: Action, *names: str) -> bool:
        """May the run do this to what has these names, of which the first is for reports?"""
        rules = self.rules()
        if not rules.refuse:
            for name in names:
                self._note(action, name)
            return True
        known = any(Effect(action, name) in rules.allowance or self._user_allows(name) for name in names)
        return known or self.refuse(action, names[0])

    def is_free(self, real: str) -> bool:
        """Is this path one that a run has no need to keep its changes away from?"""
        return (
            is_inside(real, self._folder)
            or is_inside(real, _SHARED_MEMORY)
            or bool(_TRANSIENT.match(real))
            or self._is_cache(real)
            or self._user_allows(real)
        )

    def _is_cache(self, real: str) -> bool:
        return bool(_COMPILER_CACHE.search(real)) or any(is_inside(real, each) for each in self._caches)

    def may_open(self, path: str, flags: int) -> bool:
        """May the run open this path with these flags?"""
        creates = bool(flags & os.O_CREAT)
        if not flags & WRITING or _is_folder(path, follow=True):
            return True
        if creates and (flags & os.O_EXCL or flags & WRITING == os.O_CREAT):
            return self.may_change(Action.CREATE, path, creates=True)
        action = Action.APPEND if flags & os.O_APPEND else Action.WRITE
        return self.may_change(action, path, creates, follow=True, keep=not flags & os.O_TRUNC)

    def may_change(
        self, action: Action, path: str, creates: bool = False, follow: bool = False, keep: bool = True
    ) -> bool:
        """May the run change this path? `creates` says that it need not exist, and `keep` is for its content.

        What would fail by itself is let through, so that the run meets the true error.
        """
        exists = _is_folder(path, follow) is not None
        if (exists and action is Action.CREATE) or not (exists or creates):
            return True
        real = _real(path, follow)
        if not exists and not access(dirname(real), W_OK):
            return True
        if not is_inside(real, self._private) and is_inside(abspath(path), self._tree):
            with contextlib.suppress(OSError):
                make_private(Path(abspath(path)), Path(self._tree), follow, keep)
            self.ledger.touched.touch()
            real = _real(path, follow)
        if exists and follow:
            real = self._first_name(real)
        if not is_inside(real, self._folder):
            return bool(_TRANSIENT.match(real)) or self._may_change_outside(action, real, exists)
        if is_inside(real, self._tree) and not re.search(r"__pycache__(.[^\\/]*\.pyc[.\d]*)?$", real):
            self.ledger.touched.touch()
        return action is not Action.REMOVE or any(is_inside(real, each) for each in self._ours)

    def may_link(self, source: str, target: str) -> bool:
        """May the run make a hard link? A change under the new name then counts as one under the old."""
        self.ledger.touched.touch()
        if not is_inside(real := realpath(source), self._folder):
            self._note(Action.LINKED, real)
        return self.may_change(Action.CREATE, target, creates=True)

    def _first_name(self, real: str) -> str:
        """The outside file of which a run made this path a hard link, or else the path itself."""
        if not _TRANSIENT.match(real) and (here := stat(real)).st_nlink > 1:
            self.rules()
            for source in self._linked:
                with contextlib.suppress(OSError):
                    if samestat(stat(source), here):
                        return source
        return real

    def may_remove(self, path: str) -> bool:
        """May the run remove a file, or a folder? With something in it, that fails by itself."""
        is_full = _is_folder(path, follow=False) and entries_of(Path(path), 0) is None and access(path, R_OK)
        return bool(is_full) or self.may_change(Action.REMOVE, path)

    def may_rename(self, source: str, target: str) -> bool:
        """May the run move a file or folder?"""
        if _is_folder(source, follow=False) is None:
            return True
        return self.may_change(Action.REMOVE, source) and self.may_change(Action.WRITE, target, creates=True)

    def _may_change_outside(self, action: Action, real: str, exists: bool) -> bool:
        rules, above = self.rules(), [real, *map(str, Path(real).parents)]
        made = (Effect(kind, place) for place in above for kind in (Action.CREATE, Action.CACHED))
        if not self._done.isdisjoint(made):
            return True
        if self._is_cache(real) and action is not Action.REMOVE:
            if not exists:
                self._note(Action.CACHED, real)
            return True
        if rules.refuse and self._user_allows(real):
            return True
        inherited = any(Effect(Action.CREATE, place) in rules.allowance for place in above)
        beside = not exists and dirname(real) in (*self._homes, _SHARED_MEMORY)
        if rules.refuse and not (real in self._changed or inherited or beside):
            return self.refuse(action if exists else Action.CREATE, real)
        # Runs can share a log or a lock, and taking back one's lines would lose another's.
        is_log = action is Action.APPEND and (not rules.undo or Effect(action, real) in rules.allowance)
        is_lock = real.endswith(".lock") and real in self._changed and not (exists and lstat(real).st_size)
        if not (is_log or is_lock or self.ledger.claim(Effect(action, real), save=rules.undo)):
            self._note(Action.DISTURBED, real)
            if rules.undo:
                return False
        if action is Action.APPEND or exists:
            self._note(action, real)
        if not exists:
            self._note(Action.CREATE, real)
        return True

    def may_connect(self, host: str, port: int) -> bool:
        """May the run connect, or send, to this address? A lookup of a name changes nothing."""
        rules, host = self.rules(), host.partition("%")[0]
        if port in (0, _DNS_PORT):
            return True
        if _is_local(host):
            return self._may_use_service(rules, f"localhost:{port}")
        return self.may(Action.CONNECT, f"{self._names.get(host, host)}:{port}", f"{host}:{port}")

    def may_connect_locally(self, name: str) -> bool:
        """The same for a Unix socket: its path, or "@" and its abstract name."""
        if name.startswith("@"):
            return self._may_use_service(self.rules(), name)
        real = realpath(name)
        self.rules()
        made = any(Effect(Action.CREATE, str(place)) in self._done for place in (real, *Path(real).parents))
        if made or is_inside(real, self._private) or _NAME_SERVICES.search(real) or not Path(real).exists():
            return True
        return self.may(Action.CONNECT, real)

    def _may_use_service(self, rules: Rules, name: str) -> bool:
        """What was not in use before the run is the run's own server, or nothing at all."""
        is_new = rules.services is not None and name not in rules.services
        return (rules.refuse and is_new) or self.may(Action.CONNECT, name)

    def may_signal(self, target: int, root: int) -> bool:
        """May the run signal this process, or with a negative number this group? `root` started its own."""
        if target == -1:
            return self.may(Action.SIGNAL, "every process")
        pids = [abs(target)] if target else []
        if target < 0 and not psutil.pid_exists(-target):
            pids = [pid for pid in psutil.pids() if _group_of(pid) == -target]
        for pid in pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                if not self._is_own(process := psutil.Process(pid), root):
                    return self.may(Action.SIGNAL, f"process {pid} ({process.name()})")
        return True

    def _is_own(self, process: psutil.Process, root: int) -> bool:
        with contextlib.suppress(psutil.AccessDenied):
            above: psutil.Process | None = process
            while above is not None:
                if root in (above.pid, above.ppid()):
                    return True
                above = above.parent()
            return is_inside(process.environ().get("TMPDIR", ""), self._private)  # a daemon that it started
        return False


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
