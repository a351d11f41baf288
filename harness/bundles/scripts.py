"""The scripts and settings files in a bundle. `@NAME@` marks what `fill` puts in."""

import re

BESIDE = '$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)'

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
install --constraint "$here/constraints.txt" --requirement "$here/requirements.txt" "$here/@WHEEL@"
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
    timeout --kill-after=1 @SECONDS@ "$python" -P -m headcheck.bundles.autograde \
        @SETTINGS@ @SUBMISSION@ "$results"
    case $? in
        0) ;;
        124) cat "$here/out-of-time.txt" >"$results" ;;
        *) cat "$here/not-graded.txt" >"$results" ;;
    esac
}
main; exit
"""

WORKFLOW = """\
name: Autograding Tests
on: [push, repository_dispatch]
permissions:
  checks: write
  actions: read
  contents: read
jobs:
  run-autograding-tests:
    runs-on: ubuntu-latest
    timeout-minutes: @MINUTES@
    if: github.actor != 'github-classroom[bot]'
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        continue-on-error: true
        with:
          python-version: "@PYTHON@"
      - name: Install headcheck
        continue-on-error: true
        run: bash .github/headcheck/setup.sh
      - name: Grade
        id: headcheck
        run: bash .github/headcheck/run_autograder
      - name: Autograding Reporter
        uses: classroom-resources/autograding-grading-reporter@v1
        env:
          HEADCHECK_RESULTS: ${{ steps.headcheck.outputs.result }}
        with:
          runners: headcheck
"""

DOCKERFILE = """\
FROM python:@PYTHON@-slim
COPY . /opt/headcheck/source
RUN bash /opt/headcheck/source/setup.sh
ENTRYPOINT ["bash", "/opt/headcheck/source/run_autograder"]
"""

QUESTION = """\
<pl-question-panel>
  <p>Upload your tests, and your implementation if one is asked for.</p>
  <pl-file-upload file-names="test_@MODULE@.py" optional-file-patterns="*.py"></pl-file-upload>
</pl-question-panel>
<pl-submission-panel>
  <pl-external-grader-results></pl-external-grader-results>
  <pl-file-preview></pl-file-preview>
</pl-submission-panel>
"""


def fill(template: str, values: dict[str, str]) -> bytes:
    return re.sub(r"@([A-Z]+)@", lambda mark: values[mark[1]], template).encode()
