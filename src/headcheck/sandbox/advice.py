"""Say what would give this machine a protection that it lacks."""

import errno
import re

_ELSEWHERE = "a Linux virtual machine or an ordinary container"


def advice(name: str, error_number: int | None, release: str) -> str:
    """The cure for a failed trial of the protection `name`, on the kernel that `uname -r` calls `release`."""
    if "gvisor" in release.lower() or release == "4.4.0":  # the version that gVisor claims to be
        return f"this is gVisor, which has no Landlock whatever Linux it runs on: grade in {_ELSEWHERE}"
    if name == "processes" and error_number == errno.EBUSY:
        if "microsoft" in release.lower():
            return "mirrored networking is in the way: set networkingMode=nat in .wslconfig, and restart WSL"
        return f"another program already supervises this process through seccomp: grade in {_ELSEWHERE}"
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < (5, 13):
        return f"this is Linux {release}: grade on Linux 5.13 or newer"
    if name == "files":
        return "enable Landlock: add it to the kernel's lsm= option, and let a container call it"
    return "install libseccomp, and let a container load seccomp filters of its own"
