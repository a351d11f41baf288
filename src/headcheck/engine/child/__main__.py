"""One run in a new interpreter, for systems where fork is missing or unsafe."""

import pickle
import sys
from pathlib import Path

from headcheck.engine.child import main, warm
from headcheck.sandbox import hooks
from headcheck.sandbox.processes import bind_descendants

bind_descendants()
folder = Path(sys.argv[1])
environment = pickle.loads((folder.parent / "environment").read_bytes())
if not environment.policies:
    hooks.supervise(folder)
main.run(folder, prepare=lambda: warm.preload(environment))
