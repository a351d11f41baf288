"""Let a run move files between its own folders under Landlock's first version (Linux 5.13 to 5.18).

That version answers every such rename or link with EXDEV, as if the folders lay on different disks.
"""

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

_rename, _link = os.rename, os.link


def _place(name: Any, folder_fd: int | None) -> Path:
    return Path("" if folder_fd is None else f"/proc/self/fd/{folder_fd}", os.fsdecode(name))


def _move(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    """`os.rename`, or else a copy beside `dst` and a rename there, so that `dst` still changes atomically."""
    try:
        return _rename(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    source, target = _place(src, src_dir_fd), _place(dst, dst_dir_fd)
    draft, aside = (Path(tempfile.mktemp(prefix=".", dir=path.parent)) for path in (target, source))
    _rename(source, aside)  # refused, as the move should be, where the source is not the run's own
    try:
        if aside.is_dir() and not aside.is_symlink():
            shutil.copytree(aside, draft, symlinks=True)
        else:
            shutil.copy2(aside, draft, follow_symlinks=False)
        _rename(draft, target)
    except OSError:
        _rename(aside, source)
        _remove(draft)
        raise
    _remove(aside)


def _link_or_copy(src: Any, dst: Any, **options: Any) -> None:
    """`os.link`, or else a copy. The kernel has already refused a `dst` that exists."""
    try:
        _link(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.copy2(_place(src, options.get("src_dir_fd")), _place(dst, options.get("dst_dir_fd")))


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def rename_by_copying() -> None:
    """Replace `os.rename`, `os.replace` and `os.link` in this process, and so `pathlib`'s too."""
    os.rename = os.replace = _move
    os.link = _link_or_copy
