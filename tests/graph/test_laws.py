"""What must hold for any change to any job."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import overlaptrace
from overlaptrace.api import load_simulation
from tests.graph.programs import IN_PROCESS
from tests.simulator import DDP, FSDP, Pipeline, TensorParallel, simulate

pytestmark = pytest.mark.slow

_COSTS = {"layers": 1, "steps": 3, "overlap_slowdown": 1.3, "profiler_us": 3.0, "jitter": 0.05}
JOBS = [
    (DDP(**_COSTS, ranks=2, sync_each_step=False), "none"),
    (DDP(**_COSTS, ranks=2, compute_scale=0.05, layer_mb=2, bucket_mb=1), "recorded"),
    (replace(FSDP(**_COSTS, ranks=2), layers=2), "stream"),
    (TensorParallel(**_COSTS, slow_loader={1: 2}), "none"),
    (Pipeline(**_COSTS, stages=2, micro_batches=2), "recorded"),
]
jobs = st.integers(0, len(JOBS) - 1)
factors = st.floats(1.01, 20)
KINDS = {
    "link": lambda slower: f"{1 / slower}x",
    "host": lambda slower: f"{1 / slower}x",
    "scale": lambda slower: {"category:gemm": slower},
}
OTHERS = {
    "world_size": st.sampled_from([4, 8, 64]),
    "link": st.sampled_from(["0.2x", "3x", "80GB/s", "h100+ib400"]),
    "scale": st.sampled_from(["*=0", "*=0.5", "category:gemm=3"]),
    "host": st.sampled_from(["0.5x", "10000x"]),
    "fix_straggler": st.just(True),
    **dict.fromkeys(("hide", "overlap", "issue_early"), st.just("kernel:nccl & phase:backward")),
    "drop": st.just("kernel:nccl & nth:1"),
}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    @cache
    def graph(number):
        job, waits = JOBS[number]
        folder = simulate(job).write(tmp_path_factory.mktemp("laws"), waits=waits)
        return load_simulation(folder, settings=IN_PROCESS)

    return graph


def check_range(result):
    least, most = result.gain_range_ns
    assert least <= result.gain_ns <= most <= result.base_step_ns
    assert result.predicted_step_ns == result.base_step_ns - result.gain_ns
    assert not result.gain_is_bound or max(-least, most) == abs(result.gain_ns)


@settings(max_examples=20)
@given(jobs, st.dictionaries(st.sampled_from(list(KINDS)), factors, min_size=1), st.booleans())
def test_slower_never_gains_and_faster_never_loses(graphs, job, sizes, faster):
    changes = {key: KINDS[key](1 / size if faster else size) for key, size in sizes.items()}
    result = overlaptrace.predict(graphs(job), **changes)
    check_range(result)
    assert result.gain_range_ns[0] >= 0 if faster else result.gain_range_ns[1] <= 0
    # A gain's sign is enforced, so the replay itself must be shown to obey.
    before, after = (
        sum(item.time_ns for item in path)
        for path in (result.critical_path, result.predicted_critical_path)
    )
    assert after <= 1.002 * before if faster else after >= 0.998 * before


@settings(max_examples=20)
@given(jobs, st.fixed_dictionaries({}, optional=OTHERS))
def test_a_range_holds_its_gain_whatever_is_combined(graphs, job, changes):
    try:
        result = overlaptrace.predict(graphs(job), **changes)
    except overlaptrace.InputError as error:
        assert "selects no communication" in str(error) or "no row meets" in str(error)  # noqa: PT017
    else:
        check_range(result)


@pytest.mark.parametrize("job", range(len(JOBS)))
def test_a_change_that_changes_nothing_gains_nothing(graphs, job):
    graph = graphs(job)
    same = {"link": "1x", "host": "1x", "scale": "*=1", "world_size": JOBS[job][0].ranks}
    result = overlaptrace.predict(graph, **same, unprofiled_step=0.98 * graph.replayed.step_ns)
    assert result.gain_range_ns == (0, 0)
