# Judges a pull request for 512 GPUs on runners with none, or one. Copy the jobs that you want to
# .github/workflows/, give your own job as `command`, and point `uses` at a checkout of overlaptrace.
name: overlap at 512 ranks

on: pull_request

permissions:
  contents: read

jobs:
  # With no GPU, times say nothing of the real job, but its calls and bytes are exact.
  no-gpu:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # HEAD is the pull request merged into its base, and HEAD^ is that base.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install torch numpy
      - uses: ./
        with:
          base: HEAD^
          candidate: HEAD
          command: python examples/ddp_train.py --steps 1000
          record-arguments: --emulate 512 --link h100+ib400 --repeats 1
          arguments: --budgets-only --max-calls base --max-bytes base --same-order

  one-gpu:
    runs-on: self-hosted # With one GPU of the cluster's kind, and your job's Python.
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
      - uses: ./
        with:
          base: HEAD^
          candidate: HEAD
          command: python examples/ddp_train.py --steps 1000 --cuda
          record-arguments: --emulate 512 --link h100+ib400 --repeats 5
          on-inconclusive: pass
