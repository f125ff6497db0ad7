"""Predictions against the simulator, which runs each change for real."""

from dataclasses import replace
from itertools import cycle

import pytest

import overlaptrace
from overlaptrace.analysis.graph.derivation import edges_of
from overlaptrace.analysis.graph.edges import Kind
from overlaptrace.api import load_simulation
from tests.graph import scoring
from tests.graph.programs import IN_PROCESS, graph_of
from tests.graph.trials import SIZE_TRIALS, TRIALS
from tests.simulator import DDP, Pipeline, simulate

pytestmark = pytest.mark.slow
each_job = pytest.mark.parametrize("name", scoring.JOBS)

# `benchmarks/predict_simulated.py` runs them all, at every slowdown, and counts the misses.
SETTINGS = [
    *(("DDP", each) for each in ("plain", "long loader", "profiler-bound", "host-bound")),
    *(("DDP", each) for each in ("slow loader", "slow GPU", "uneven by step", "8 ranks, flat")),
    *(("FSDP", each) for each in ("slow link", "chatty", "2 ranks, flat")),
    ("TP x DP", "sequence parallel"),
    *(("1F1B", each) for each in ("batched", "slow GPU", "heavy stage")),
]


def short(name):
    """`benchmarks/predict.py` runs the jobs at full length."""
    job = scoring.JOBS[name]
    shorter = {"layers": 1, "micro_batches": 6} if isinstance(job, Pipeline) else {"layers": 3}
    return replace(job, steps=3, **shorter)


@pytest.mark.parametrize(
    ("key", "waits"), list(zip(SETTINGS, cycle(("recorded", "none", "stream")))), ids=str
)
def test_step_within_3_percent_and_gain_within_20(tmp_path, key, waits):
    """With slowdown, the communicator's order and the profiler's cost, none of them told."""
    trials = [own for own in (*TRIALS, *SIZE_TRIALS) if (own.family, own.setting) == key]
    costs = {"overlap_slowdown": 1.3, "slowdown_mode": "while_covered"}

    def rerun_ns(job):
        again = replace(job, **costs, seed=1, steps=3, warmup_steps=0)
        return simulate(again, profiled=False).steady_step_ns

    folder = simulate(replace(trials[0].traced, **costs)).write(tmp_path, waits=waits)
    graph, before = load_simulation(folder, settings=IN_PROCESS), rerun_ns(trials[0].traced)
    for trial in trials:
        result = overlaptrace.predict(graph, **trial.options, unprofiled_step=before)
        after = rerun_ns(trial.changed)
        if result.gain_is_bound:
            assert 0 < before - after <= result.gain_ns, trial.options
        else:
            assert result.predicted_step_ns == pytest.approx(after, rel=0.03), trial.options
            assert result.gain_ns == pytest.approx(before - after, rel=0.2), trial.options


def test_a_model_in_which_overlap_is_free_would_miss(tmp_path):
    job = DDP(layers=3, steps=3, overlap_slowdown=1.3)
    run = simulate(job)
    true = run.step_ns - simulate(replace(job, link_gb_s=2 * job.link_gb_s)).step_ns
    free, ours = (
        graph_of(run.write(tmp_path)),
        load_simulation(tmp_path, settings=IN_PROCESS),
    )
    assert overlaptrace.predict(free, link="2x").gain_ns < 0.7 * true
    assert overlaptrace.predict(ours, link="2x").gain_ns == pytest.approx(true, rel=0.2)


@each_job
def test_waits_are_read_and_inferred(tmp_path, name):
    run = simulate(short(name))
    true = scoring.true_waits(run)
    assert scoring.waits_of(graph_of(run.write(tmp_path / "recorded")).graph) == true
    found = scoring.waits_of(graph_of(run.write(tmp_path / "none", waits="none")).graph)
    recall, precision = scoring.recall_and_precision(found, true)
    assert recall >= 0.9
    assert precision >= 0.8


def test_the_graph_grows_linearly_with_the_ranks(tmp_path):
    """A collective's members are chained, and not joined pair by pair."""
    sizes = []
    for ranks in (4, 16):
        folder = simulate(DDP(ranks=ranks, layers=1, steps=2)).write(tmp_path / str(ranks))
        edges = edges_of(load_simulation(folder, settings=IN_PROCESS).graph)
        sizes.append((len(edges), (edges.kind == Kind.ARRIVAL).sum()))
    assert [large / small for small, large in zip(*sizes, strict=True)] == pytest.approx(
        [4, 4], abs=0.5
    )
