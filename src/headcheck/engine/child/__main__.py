"""Runs in a new interpreter, for systems where fork is missing or unsafe."""

import gc
import os
import pickle
import sys
from pathlib import Path

from headcheck.engine.child import main, resident, warm
from headcheck.engine.child.emitting import Emitter
from headcheck.engine.orders import Orders
from headcheck.engine.workspace import Workspace
from headcheck.sandbox import hooks
from headcheck.sandbox.processes import bind_descendants

bind_descendants()
space = Workspace(Path(sys.argv[1]))
environment = pickle.loads((space.folder.parent / "environment").read_bytes())
gc.disable()  # importing makes a great many objects, and little garbage
try:
    warm.preload(environment)
except Exception as error:
    Emitter(space.events, Orders.take(space.orders).token)("fatal", reason=f"{type(error).__name__}: {error}")
    raise
gc.freeze()
gc.enable()
if not environment.policies:
    hooks.supervise(space.folder)
if "--stay" not in sys.argv:
    main.run(space.folder)
leave = os._exit
try:
    resident.serve(space.folder)
finally:
    leave(0)
