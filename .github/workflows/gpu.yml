name: GPU

# Never on pull requests, which would run a stranger's code on your machine.
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu # two runs on one card would spoil each other's times

jobs:
  gpu:
    # Without a runner, the job would wait for a day and then fail.
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet --editable '.[gpu,policy]' pytest-benchmark
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Check and measure
        # The tool cache outlasts the job, and so does the history.
        run: python tools/gpu.py --out "$RUNNER_TOOL_CACHE/headcheck-pooling"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: pooling-history
          path: ${{ runner.tool_cache }}/headcheck-pooling
