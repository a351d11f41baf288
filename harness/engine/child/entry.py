"""Import the code under test before any test does, and put student code under its rules."""

import importlib
import sys
from pathlib import Path

from headcheck.engine.child import concealment, imports, tampering
from headcheck.engine.child.binding import Pinned
from headcheck.engine.child.session import Emit, Session
from headcheck.engine.model import Guard, Role, Subject


def import_entry(subject: Subject, guard: Guard | None, session: Session, root: Path, emit: Emit) -> None:
    """Import the module under test, and keep student code on either side of it to its rules."""
    assert subject.entry is not None
    if guard is None:
        module = importlib.import_module(subject.entry)
    elif guard.role == Role.TESTS:
        module = concealment.conceal(importlib.import_module(subject.entry), guard.public)
        imports.restrict(guard, root, emit)
    else:
        hide_modules = imports.restrict(guard, root, emit)
        watchman = tampering.Watchman(root, root / guard.folder, emit)
        module = importlib.import_module(subject.entry)
        watchman.undo()
        session.after_collection += [watchman.remember, hide_modules]
        session.after_test = watchman.check
    sys.modules[subject.entry] = module
    sys.meta_path.insert(0, Pinned(subject.entry, module))
