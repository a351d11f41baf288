"""Ask git about a project. A command that fails is an error, in git's own words."""

import os
import subprocess
from pathlib import Path

from headcheck.support.errors import UsageError
from headcheck.support.notes import note


class GitError(UsageError):
    """A git command failed, or git could not be started."""


def repository_of(folder: Path) -> Path | None:
    """The root of the working tree that holds `folder`, found without running git."""
    return next((above for above in (folder, *folder.parents) if (above / ".git").exists()), None)


def folder_in_repository(folder: Path) -> str:
    """The path from the repository's root to `folder` with a closing slash, or "" at the root or outside."""
    folder = folder.resolve()
    return "".join(f"{part}/" for part in folder.relative_to(repository_of(folder) or folder).parts)


def git(root: Path, *arguments: str) -> bytes:
    """What `git ARGUMENTS` prints when it is run in `root`."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=root,
            capture_output=True,
            stdin=subprocess.DEVNULL,
        )
    except OSError as error:
        raise GitError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())[:1000]
        raise GitError(f"`git {arguments[0]}` failed in {root}: {said or f'exit code {done.returncode}'}")
    return done.stdout


def git_paths(root: Path, *arguments: str) -> list[str]:
    """The fields that a git command prints under `-z`."""
    return [os.fsdecode(path) for path in git(root, *arguments).split(b"\0") if path]


def git_ignored(root: Path) -> set[str]:
    """The files and folders that git ignores. Where git cannot tell there are none, and a note says why."""
    try:
        listing = git_paths(
            root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        )
    except GitError as error:
        if repository_of(root):
            note(f"files that git ignores are copied and mutated like any other, as {error}")
        return set()
    return {path.rstrip("/") for path in listing}
