"""A comparison's headline must be true of the calls that are shown under it."""

from contextlib import ExitStack

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dashboards.examples import find_examples
from dashboards.runs import Run
from overlaptrace.analysis.overlap.summary import analyze_job
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.settings import Settings
from overlaptrace.regression.compare import compare_results
from overlaptrace.tables.job import open_job
from tests.dashboards.traces import (
    ALL_GATHER,
    COMM,
    COMPUTE,
    EPOCH,
    GEMM,
    STEP,
    Kernel,
    write_trace,
)

pytestmark = pytest.mark.slow

SLOTS = (100, 500)
# A gather's length, and for how long `attention` and then `mlp` run from its start, in µs.
CALLS = st.tuples(*map(st.sampled_from, ([100, 200, 300], [0, 10, 80, 200], [0, 0, 60])))
SIDES = st.lists(st.tuples(CALLS, CALLS), min_size=1, max_size=3)


def kernels(step):
    found = [Kernel(GEMM, COMPUTE, 50, 20, "embedding")]
    for start, (length, attention, mlp) in zip(SLOTS, step, strict=True):
        found.append(Kernel(ALL_GATHER, COMM, start, length, "fetch"))
        found += [Kernel(GEMM, COMPUTE, start, attention, "attention")] * bool(attention)
        found += [Kernel(GEMM, COMPUTE, start + attention, mlp, "mlp")] * bool(mlp)
    return found


def truth(steps, shown, pane):
    """The exposed time of what a pane shows, and its hidden time by label, from the schedule."""
    step = steps[pane.sample.step]
    if shown.paired:
        step = [step[SLOTS.index(pane.sample.start_ns // 1000 - EPOCH - STEP * pane.sample.step)]]
    hidden = {
        "attention": sum(min(length, first) for length, first, _ in step),
        "mlp": sum(max(min(length - first, second), 0) for length, first, second in step),
    }
    return sum(length for length, _, _ in step) - sum(hidden.values()), hidden


@settings(max_examples=25)
@given(SIDES, SIDES)
# Still 41 % hidden, and a second call that moves against the first.
@example([((100, 200, 0), (300, 0, 0))], [((200, 80, 0), (200, 0, 0))])
@example([((300, 200, 0), (100, 0, 0))], [((100, 0, 0), (300, 10, 0))])
def test_a_headline_agrees_with_its_example(tmp_path_factory, base, candidate):
    folder, sides = tmp_path_factory.mktemp("sides"), (base, candidate)
    with ExitStack() as stack:
        runs = []
        for at, steps in enumerate(sides):
            path = write_trace(folder / f"{at}.json", list(map(kernels, steps)))
            job = stack.enter_context(open_job([path], Settings()))
            runs.append(Run(analyze_job(job), [path], job=job))
        comparison = compare_results(runs[0].analysis, [runs[1].analysis], GateSettings())
        (shown,) = find_examples(runs, comparison, 0)
    move = shown.move
    if len(base) == len(candidate) == 1:
        assert shown.panes, "one step of one rank is the move itself"
    if not shown.panes:
        return
    (old, was_hidden), (new, is_hidden) = (truth(sides[p.side], shown, p) for p in shown.panes)
    assert [pane.sample.exposed_ns for pane in shown.panes] == [1000 * old, 1000 * new]
    assert (new > old, new < old) == (move.change_ns > 0, move.change_ns < 0)
    if move.overlap in ("began", "more"):
        assert is_hidden[move.compute] > was_hidden[move.compute] * (
            10 if move.overlap == "began" else 1
        )
    if move.overlap in ("less", "ended"):
        assert is_hidden[move.compute] < was_hidden[move.compute]
    if move.overlap == "ended":
        assert 10 * sum(is_hidden.values()) <= new + sum(is_hidden.values())
