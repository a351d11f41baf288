"""Tell a failure for want of disk space from a failure of the code."""

import errno
import shutil
import subprocess
from pathlib import Path

NEARLY_FULL = 16 * 2**20


def may_be_a_full_disk(error: BaseException, root: Path) -> bool:
    """Does the error, or one behind it, say that the disk is full, or could it mean that on this disk?

    A library in C reports a failed write as it likes. The judge also looks at the disk before it agrees.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        link = link.__cause__ or link.__context__
    if any(isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT) for link in chain):
        return True
    from_a_library = type(error).__module__.partition(".")[0] not in ("builtins", "_pytest", "doctest")
    vague = (
        from_a_library
        or type(error) is RuntimeError
        or isinstance(error, OSError | subprocess.SubprocessError)
    )
    try:
        return vague and shutil.disk_usage(root).free < NEARLY_FULL
    except OSError:
        return False
