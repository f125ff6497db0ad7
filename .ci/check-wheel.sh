#!/usr/bin/env bash
# Installs the wheel in a new environment in the folder $1, and uses it there as a user would.
set -euo pipefail
project=$PWD
cd "$1"

"$project/.venv/bin/python" -m build --outdir dist "$project" >build.log 2>&1 || {
    cat build.log
    exit 2
}
"${PYTHON:-python3}" -m venv env
env/bin/python -m pip install --quiet --no-compile --constraint "$project/constraints.txt" dist/*.whl
export OVERLAPTRACE_CACHE_DIR="$PWD/cache"

env/bin/overlaptrace run --variant reordered --set sequence=64 --steps 2 --out runs
test -s runs/report.html

# What record loads into a job is found by its path, so it must be in the wheel as files.
env/bin/overlaptrace record --stop --out recorded -- \
    env/bin/torchrun --standalone --nproc-per-node 2 "$project/examples/ddp_train.py" --steps 1000

# The rest runs from git, which gives only what is committed. A source archive has no history.
if git -C "$project" rev-parse --verify --quiet HEAD >/dev/null; then
    env/bin/python -m pip install --quiet --no-deps --force-reinstall "git+file://$project"
fi
env/bin/overlaptrace explain recorded

recordings=$project/tests/fixtures/recordings
status=0
env/bin/overlaptrace gate "$recordings/tutorial-after" "$recordings/tutorial-before" || status=$?
if [[ $status -ne 1 ]]; then
    echo "error: the gate exited $status for the tutorial's undone fix; a regression is 1." >&2
    exit 2
fi
