"""Make an audit in a process of its own, in a workspace, where the user's code can harm nothing.

Run as a program, this is that process: it takes the pickled options, and leaves its answer in a file.
"""

import base64
import json
import os
import pickle
import sys
import tempfile
import traceback
import urllib.parse
from dataclasses import replace
from pathlib import Path
from typing import Any

from headcheck.auditing.options import IN_WORKSPACE, AuditOptions, Waiver
from headcheck.auditing.presenting import AuditReport
from headcheck.engine.isolated import run_isolated
from headcheck.engine.mirror import mirror
from headcheck.support.decoding import using_encoding
from headcheck.support.errors import HarnessError, UsageError, one_line
from headcheck.support.files import read_source
from headcheck.support.hub import caches
from headcheck.support.notes import LOGGER, note
from headcheck.support.progress import Progress

MAX_SECONDS = 3600
HUB = ("huggingface.co:443", "*.huggingface.co:443", "*.hf.co:443")
ANSWER = "answer.json"


def _allowed(options: AuditOptions) -> list[str]:
    """The hub or its mirror, the caches of its downloads, and what the user names."""
    endpoint = urllib.parse.urlsplit(os.environ.get("HF_ENDPOINT", ""))
    port = endpoint.port or (80 if endpoint.scheme == "http" else 443)
    folders = [f"{cache}/{name}" for cache in caches() for name in ("hub", "xet")]
    folders.append(os.environ.get("HF_HUB_CACHE", ""))
    downloads = [str(Path(folder).resolve()) for folder in folders if folder and Path(folder).is_dir()]
    own = [
        str(Path(one).expanduser().resolve()) if one[:1] in ("~", ".", "/") else one for one in options.allow
    ]
    return [*HUB, *([f"{endpoint.hostname}:{port}"] if endpoint.hostname else []), *downloads, *own]


def audit_in_workspace(options: AuditOptions, waivers: list[Waiver]) -> AuditReport:
    """The report, or the error, of that process."""
    name = str(options.model)
    for file in options.files:
        read_source(file)  # an error here is instant
    (options.progress or Progress()).stage("Running it in a workspace")
    here = Path.cwd()
    tree = replace(mirror(here, omit=["*"]), borrowed=tuple(entry.name for entry in here.iterdir()))
    request = base64.b64encode(pickle.dumps((replace(options, progress=None), waivers, sys.path))).decode()
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"), "PYTHONDONTWRITEBYTECODE": "1"}
    with run_isolated(
        tree, __name__, [request], seconds=MAX_SECONDS, variables=variables, allow=_allowed(options)
    ) as run:
        acts = ", ".join(run.refused[:4])
        refused = f"The audit refused to let it {acts}: --allow lets it." if acts else ""
        if not (run.space.temp / ANSWER).exists():
            last = run.output.strip().rpartition("\n")[2][-400:]
            ending = run.stopped or f"ended with status {run.code}" + (f" ({last})" if last else "")
            raise UsageError(f"{name}: cannot be watched: its process {ending}. {refused}".strip())
        text = (run.space.temp / ANSWER).read_text("utf-8")
        ours, theirs = str(run.space.top), str(run.space.real_top).rstrip(os.sep)
        for _ in range(2):  # as JSON spells a path, and as it spells a script's string
            ours, theirs = json.dumps(ours)[1:-1], json.dumps(theirs)[1:-1]
            text = text.replace(ours, theirs)
    answer = json.loads(text)
    for said in answer["notes"]:
        note(said)
    if "report" not in answer:
        raise (UsageError if answer["usage"] else HarnessError)(f"{answer['error']} {refused}".strip())
    answer["report"]["notes"] += [refused] if refused else []
    return AuditReport(answer["report"])


def _answer(options: AuditOptions, waivers: list[Waiver], callers_path: list[str]) -> dict[str, Any]:
    sys.path += [folder for folder in callers_path if folder not in sys.path]
    notes: list[str] = []
    LOGGER.addFilter(lambda record: bool(notes.append(record.getMessage())))  # type: ignore[func-returns-value]
    try:
        from headcheck.auditing.report import run_audit
        from headcheck.auditing.standalone.containing import nothing_sent

        with using_encoding(options.encoding), nothing_sent():
            return {"notes": notes, "report": run_audit(options, waivers).to_dict()}
    except (UsageError, HarnessError) as error:
        return {"notes": notes, "error": str(error), "usage": isinstance(error, UsageError)}
    except Exception as error:
        where = "\n" + traceback.format_exc() if os.environ.get("HEADCHECK_DEBUG") else ""
        return {"notes": notes, "error": one_line(error) + where, "usage": False}


if __name__ == "__main__":
    file = Path(tempfile.gettempdir(), ANSWER)
    os.environ[IN_WORKSPACE] = str(file.parents[1])
    os.environ["HF_MODULES_CACHE"] = str(file.with_name("modules"))  # imports do not see the overlay
    file.write_text(json.dumps(_answer(*pickle.loads(base64.b64decode(sys.argv[1])))), "utf-8")
    os._exit(0)  # whatever threads and exit handlers the user's code has left
