# Copy to .github/workflows/overlap.yml. As written it runs in the overlaptrace repository; in
# yours, give your own job as `command` and point `uses` at a checkout of overlaptrace.
name: overlap

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # HEAD is the pull request merged into its base, and HEAD^ is that base.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install torch numpy

      - name: Record both commits in turn, and judge them
        id: gate
        uses: ./
        with:
          base: HEAD^
          candidate: HEAD
          command: torchrun --standalone --nproc-per-node 2 examples/ddp_train.py --steps 1000
          record-arguments: --repeats 5 --stop
          on-inconclusive: pass
          junit: gate.xml
          html: gate.html

      - if: ${{ !cancelled() && steps.gate.outputs.verdict != 'pass' }}
        uses: actions/upload-artifact@v6
        with:
          name: overlap-gate
          path: |
            gate.xml
            gate.html
