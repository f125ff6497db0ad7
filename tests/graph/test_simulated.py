"""Predictions against the simulator, which runs each change for real."""

from dataclasses import replace

import pytest

import overlaptrace
from overlaptrace.analysis.graph.edges import Kind
from tests.graph import scoring
from tests.graph.programs import IN_PROCESS, graph_of
from tests.simulator import DDP, FSDP, Pipeline, simulate

pytestmark = pytest.mark.slow
each_job = pytest.mark.parametrize("name", scoring.JOBS)


def check(graph, options, before, after):
    result = overlaptrace.predict(graph, **options)
    assert result.predicted_step_ns == pytest.approx(after.step_ns, rel=0.03), options
    assert result.gain_ns == pytest.approx(before.step_ns - after.step_ns, rel=0.2), options


def short(name):
    """`benchmarks/predict.py` runs the jobs at full length."""
    job = scoring.JOBS[name]
    shorter = {"layers": 1, "micro_batches": 6} if isinstance(job, Pipeline) else {"layers": 3}
    return replace(job, steps=3, **shorter)


@each_job
def test_step_within_3_percent_and_gain_within_20(tmp_path, name):
    run = graphs = None
    for trial, traced, options, changed in scoring.trials(short(name)):
        if run is None or run.machine != traced:
            run = simulate(traced)
            folders = [run.write(tmp_path / trial / w, waits=w) for w in ("recorded", "none")]
            graphs = list(map(graph_of, folders))
        after = simulate(changed)
        for graph in graphs:
            check(graph, options, run, after)


@pytest.mark.parametrize(
    ("job", "options", "change"),
    [
        (FSDP(prefetch=False, link_gb_s=100), {"prefetch": "all_gather"}, {"prefetch": True}),
        (DDP(compute_scale=0.02, layer_mb=1), {"host": "2x"}, {"host_speed": 2}),
        (
            DDP(sync_after_layer=2, log_ms=4),
            {"remove_sync": "log_activations"},
            {"sync_removed": True},
        ),
        (DDP(sync_each_step=False), {"link": "50GB/s"}, {"link_gb_s": 50}),
        (Pipeline(extra_layers={2: 1}), {"fix_straggler": 2}, {"extra_layers": {}}),
    ],
    ids=["prefetch", "host", "sync", "host steps ahead", "a stage with more layers"],
)
def test_other_changes(tmp_path, job, options, change):
    run = simulate(job)
    check(graph_of(run.write(tmp_path)), options, run, simulate(replace(job, **change)))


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
        edges = overlaptrace.load_graph(folder, settings=IN_PROCESS).graph.edges
        sizes.append((len(edges), (edges.kind == Kind.ARRIVAL).sum()))
    assert [large / small for small, large in zip(*sizes, strict=True)] == pytest.approx(
        [4, 4], abs=0.5
    )
