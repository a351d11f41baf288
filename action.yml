name: headcheck
description: Fail a change when mutants of its code survive the tests, or when no test runs a changed line.

# Only shell steps, and no token, secret or variable, so it works on a pull request from a fork.
inputs:
  working-directory:
    description: The project's folder in the repository.
    default: "."
  source:
    description: Files and folders to mutate, one to a line. The default is `source` in [tool.headcheck].
    default: ""
  since:
    description: Judge only what changed since this commit. Empty judges everything. Needs `fetch-depth` 0.
    default: ${{ github.base_ref && format('origin/{0}', github.base_ref) || '' }}
  shard:
    description: Run part K/N, write it to `json`, and leave the verdict to a step with `merge`.
    default: ""
  merge:
    description: Run nothing, and judge the shards' reports that this pattern matches.
    default: ""
  json:
    description: Write the report to this file, from `working-directory`.
    default: ""
  args:
    description: Further arguments of `headcheck mutate --generated`, split at white space.
    default: ""
  python:
    description: >-
      The Python, 3.11 or later, that has the project's test dependencies. The default is the active
      environment's, else that of a .venv in `working-directory` or above it, as uv makes, else `python`.
    default: ""
  install:
    description: Install the gate, without torch, beside those dependencies.
    default: "true"

runs:
  using: composite
  steps:
    - name: Find Python, and install the gate
      id: setup
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GATE_PYTHON: ${{ inputs.python }}
        GATE_INSTALL: ${{ inputs.install }}
      run: |
        if [ -n "$GATE_PYTHON" ]; then
          choices=("$GATE_PYTHON" "$GITHUB_WORKSPACE/$GATE_PYTHON")
        else
          folder=. venv=${UV_PROJECT_ENVIRONMENT:-.venv} choices=()
          homes=("$VIRTUAL_ENV" "$venv")
          until [ "$folder" -ef "$GITHUB_WORKSPACE" ] || [ "$folder" -ef "$folder/.." ]; do
            folder+=/..
            homes+=("$folder/$venv")
          done
          for home in "${homes[@]}"; do
            if [ -f "$home/pyvenv.cfg" ]; then choices+=("$home/bin/python" "$home/Scripts/python.exe"); fi
          done
          choices+=(python)
        fi
        python=
        for choice in "${choices[@]}"; do
          if command -v "$choice" > /dev/null; then
            python=$("$choice" -c 'import os, sys; print(os.path.abspath(sys.executable), end="")')
            break
          fi
        done
        if [ -z "$python" ]; then echo "::error::There is no Python at ${GATE_PYTHON:-python}."; exit 2; fi
        echo "python=$python" >> "$GITHUB_OUTPUT"
        if [ "$GATE_INSTALL" != true ]; then exit; fi
        gate=$GITHUB_ACTION_PATH/packaging/gate
        if ! "$python" -m pip --version > /dev/null 2>&1; then  # uv makes environments without pip
          if command -v uv > /dev/null; then exec uv pip install --quiet --python "$python" "$gate"; fi
          "$python" -m ensurepip > /dev/null
        fi
        "$python" -m pip install --quiet "$gate"

    - name: Run the gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GATE_PYTHON: ${{ steps.setup.outputs.python }}
        GATE_SOURCE: ${{ inputs.source }}
        GATE_SINCE: ${{ inputs.since }}
        GATE_SHARD: ${{ inputs.shard }}
        GATE_MERGE: ${{ inputs.merge }}
        GATE_JSON: ${{ inputs.json }}
        GATE_ARGS: ${{ inputs.args }}
      run: |
        # The tests may start the environment's own programs.
        PATH=$(cd "$(dirname "$GATE_PYTHON")" && pwd):$PATH
        read -r -d '' -a words <<< "$GATE_ARGS" || true
        if [ -n "$GATE_JSON" ]; then words+=("--json=$GATE_JSON"); fi
        if [ -n "$GATE_MERGE" ]; then
          IFS=$'\n'
          words+=(--merge $GATE_MERGE)
        else
          while read -r path; do
            if [ -n "$path" ]; then words+=("--source=$path"); fi
          done <<< "$GATE_SOURCE"
          if [ -n "$GATE_SINCE" ]; then words+=("--since=$GATE_SINCE"); fi
        fi
        gate=("$GATE_PYTHON" -P -m headcheck mutate --generated "${words[@]}")
        if [ -z "$GATE_SHARD" ]; then exec "${gate[@]}" --github; fi
        if [ -z "$GATE_JSON" ]; then echo "::error::A shard needs the json input, for the merge."; exit 2; fi
        rm -f -- "$GATE_JSON"
        # Survivors, exit code 1, are left for the merge to judge.
        "${gate[@]}" "--shard=$GATE_SHARD" || { code=$?; [ $code = 1 ] && [ -s "$GATE_JSON" ] || exit $code; }
