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
    description: The Python, 3.11 or later, that has the project's test dependencies.
    default: python
  install:
    description: Install the gate, without torch, beside those dependencies.
    default: "true"

runs:
  using: composite
  steps:
    - name: Install the gate
      if: inputs.install == 'true'
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: '"$PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH/packaging/gate"'

    - name: Run the gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GATE_PYTHON: ${{ inputs.python }}
        GATE_SOURCE: ${{ inputs.source }}
        GATE_SINCE: ${{ inputs.since }}
        GATE_SHARD: ${{ inputs.shard }}
        GATE_MERGE: ${{ inputs.merge }}
        GATE_JSON: ${{ inputs.json }}
        GATE_ARGS: ${{ inputs.args }}
      run: |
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
