"""The scripts and settings files in a bundle. `@NAME@` marks what `fill` puts in."""

import re

SETUP = r"""#!/usr/bin/env bash
# Installs Python @PYTHON@, a CPU build of torch, and headcheck. pip's own settings are honoured.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
home=${HEADCHECK_ROOT:-}@HOME@
export PIP_NO_CACHE_DIR=${PIP_NO_CACHE_DIR:-1}
umask 022
mkdir -p "$home"

make_venv() {
    for python in python@PYTHON@ python3; do
        if "$python" -c 'import ensurepip, sys
assert "%d.%d" % sys.version_info[:2] == "@PYTHON@" and sys.version_info.releaselevel == "final"' 2>/dev/null
        then
            "$python" -m venv --clear "$home/venv"
            return
        fi
    done
    echo "There is no Python @PYTHON@ here: fetching one with uv."
    if ! python3 -m pip --version >/dev/null 2>&1; then
        apt-get update
        DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3-pip
    fi
    python3 -m pip install --upgrade --only-binary :all: --target "$home/uv" uv
    export UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-$home/python}
    "$home/uv/bin/uv" venv --clear --no-project --python @PYTHON@ "$home/venv"
    "$home/venv/bin/python" -m ensurepip
}

install() { "$home/venv/bin/python" -m pip install "$@"; }

make_venv
# Only a CPU build has this version, so neither command can fetch CUDA.
install --no-deps "torch==@TORCH@+cpu" ||
    install --no-deps "torch==@TORCH@+cpu" \
        --index-url "${HEADCHECK_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}"
install --requirement "$here/pinned.txt" --requirement "$here/requirements.txt"
"$home/venv/bin/python" -m zipfile -e "$here/headcheck.zip" "$home/venv/lib/python@PYTHON@/site-packages"
"$home/venv/bin/python" -P -c 'import torch, headcheck.bundles.autograde'
echo "headcheck is ready."
"""

RUN = r"""#!/usr/bin/env bash
# Grades one submission. A result that says "not graded" stands first, and again if the grader dies.
main() {
    local here root python results
    root=${HEADCHECK_ROOT:-}
    here=@HERE@
    python=${HEADCHECK_PYTHON:-$root@HOME@/venv/bin/python}
    results=@RESULTS@
    mkdir -p "$(dirname "$results")"
    cat "$here/not-graded.txt" >"$results"
    timeout --kill-after=1 "${HEADCHECK_SECONDS:-@SECONDS@}" "$python" -P -m headcheck.bundles.autograde \
        @SETTINGS@ @SUBMISSION@ "$results"
    case $? in
        0) ;;
        124) cat "$here/out-of-time.txt" >"$results" ;;
        *) cat "$here/not-graded.txt" >"$results" ;;
    esac
}
main; exit
"""

# Classroom 50 runs this with its own Python, in the student's checkout, so it needs no package.
AUTOGRADER = '''\
"""Install headcheck, grade the checkout, and write result.json and release-body.md for Classroom 50."""

import datetime
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB_SECONDS = 14 * 60  # of the job's 15 minutes, one is left for its other steps
here, began, given = Path(__file__).resolve().parent, time.monotonic(), os.environ

if "HEADCHECK_PYTHON" not in given:
    subprocess.run(["bash", here / "setup.sh"], cwd=here, check=False)
seconds = max(1, min(@SECONDS@, int(JOB_SECONDS - (time.monotonic() - began))))
with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "grade.json")
    ours = {"HEADCHECK_RESULTS": str(file), "HEADCHECK_SECONDS": str(seconds)}
    subprocess.run(["bash", here / "run_autograder"], env={**given, **ours}, check=True)
    grade = json.loads(file.read_bytes())

if grade["result"] is None:  # the platform then posts an error, and records no score
    sys.exit(grade["headline"])
result = {
    "schema": "classroom50/result/v1",
    "classroom": given["CLASSROOM"],
    "assignment": given["ASSIGNMENT"],
    "submission": given["SUBMISSION_TAG"],
    "commit": given["COMMIT_URL"],
    "release": given["RELEASE_URL"],
    "review": given.get("REVIEW_URL") or given["COMMIT_URL"],
    "datetime": datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
    **grade["result"],
}
for name, text in {"result.json": json.dumps(result, indent=2), "release-body.md": grade["body"]}.items():
    Path(name).unlink(missing_ok=True)  # never through a link of the student's
    Path(name).write_text(text, encoding="utf-8")
'''

DOCKERFILE = """\
FROM python:@PYTHON@-slim
COPY . /opt/headcheck/source
RUN bash /opt/headcheck/source/setup.sh
ENTRYPOINT ["bash", "/opt/headcheck/source/run_autograder"]
"""

QUESTION = """\
<pl-question-panel>
  <p>Upload what the assignment asks for: @WORK@, your tests, or both. Zip any folders.</p>
  <pl-file-upload optional-file-patterns="*.py,*.ipynb,*.zip"></pl-file-upload>
</pl-question-panel>
<pl-submission-panel>
  <pl-external-grader-results></pl-external-grader-results>
  <pl-file-preview></pl-file-preview>
</pl-submission-panel>
"""


def fill(template: str, values: dict[str, str]) -> bytes:
    """A script with its marks replaced."""
    return re.sub(r"@([A-Z]+)@", lambda mark: values[mark[1]], template).encode()
