"""What a contained run may do, and the protections that hold it to that."""

from dataclasses import dataclass

from headcheck.support.errors import UsageError

PROTECTIONS = {
    "files": "reads only Python and system libraries; writes only in its private folder",
    "network": "opens no socket of any kind, except a connected pair",
    "system": "no capabilities, no hold on other processes, no state outside its folder",
    "processes": "signals only its own processes; their number, total memory and disk use are capped",
    "limits": "CPU time, memory and file size are capped in each process",
}


@dataclass(frozen=True)
class Protection:
    """One protection, and whether it holds on this machine."""

    name: str
    on: bool
    detail: str  # what it gives, or why it is missing
    advice: str = ""  # what would cure that


@dataclass(frozen=True)
class Policy:
    """What a contained run may read, and how much it may use."""

    hidden: tuple[str, ...] = ()  # unreadable, even inside the Python installation
    readable: tuple[str, ...] = ()
    memory_mib: int = 2048  # beyond what the process maps when it enters
    cpu_seconds: int = 600
    processes: int = 64  # threads count too
    file_mib: int = 64
    disk_mib: int = 256
    protections: frozenset[str] = frozenset(PROTECTIONS)

    def __post_init__(self) -> None:
        if unknown := sorted(self.protections - PROTECTIONS.keys()):
            raise UsageError(f"no protection is called {unknown[0]!r}: choose from {', '.join(PROTECTIONS)}")
        for name in ("memory_mib", "cpu_seconds", "processes", "file_mib", "disk_mib"):
            if not 1 <= getattr(self, name) < 2**31:
                raise UsageError(f"{name} must be at least 1 and below 2**31, not {getattr(self, name)}")
