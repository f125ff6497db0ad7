"""The unchanged replay and its critical path, and that the fit is earned."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import overlaptrace
from overlaptrace.analysis.changes.buckets import Rebucket, largest_bucket_bytes
from overlaptrace.analysis.changes.straggler import FixStraggler
from overlaptrace.analysis.graph.chains import Chains
from overlaptrace.analysis.graph.derivation import edges_of
from overlaptrace.analysis.graph.edges import NONE, Basis, Kind
from overlaptrace.analysis.graph.replay import Replay
from tests.graph.programs import MB, gain, graph_of, kernel, late, ms, reducing
from tests.graph.scoring import blind_to_waits
from tests.simulator import DDP, Serving, simulate

pytestmark = pytest.mark.slow


def totals(path, *fields):
    """Leaves out the machine's own microseconds."""
    found = Counter()
    for item in path:
        found[tuple(getattr(item, field) for field in fields)] += item.time_ns
    return {key: time for key, time in found.items() if time > 100_000}


@pytest.mark.parametrize("waits", ["recorded", "stream", "none"])
def test_the_path_runs_through_the_transfer_and_not_what_hides_behind_it(traced, waits):
    result = overlaptrace.predict(traced(reducing, waits=waits))
    assert result.measured_step_ns == ms(20)
    assert result.replayed_step_ns == result.predicted_step_ns == ms(20)
    assert (result.gain_ns, result.predicted_critical_path) == (0, [])
    assert totals(result.critical_path, "kind", "name") == {
        ("compute", "produce"): ms(10),
        ("transfer", "all_reduce"): ms(8),
        ("compute", "consume"): ms(2),
    }
    assert (result.fit.recorded_waits, result.fit.inferred_waits) == (
        (8, 0) if waits == "recorded" else (0, 8)
    )


def test_the_path_crosses_to_the_late_rank_and_waiting_is_not_on_it(traced):
    result = overlaptrace.predict(traced(late))
    assert result.replayed_step_ns == ms(25)
    by_rank = totals(result.critical_path, "rank", "label")
    assert (by_rank[1, "load"], by_rank[1, "layer 1"]) == (ms(5), ms(10))
    assert totals(result.critical_path, "kind") == {
        ("host",): ms(5),
        ("compute",): ms(12),
        ("transfer",): ms(8),
    }
    assert sum(item.share_pct for item in result.critical_path) == pytest.approx(100)
    assert sum(item.time_ns for item in result.critical_path) == ms(25)


def test_an_item_says_where_it_lies_in_the_trace(traced):
    path = overlaptrace.predict(traced(late)).critical_path
    place = next(item.longest for item in path if item.name == "produce")
    assert (place.rank, place.kernels) == (1, ["produce"])
    assert (place.offset_ns, place.end_ns - place.start_ns) == (ms(5), ms(10))


def test_what_is_critical_after_a_change(traced):
    path = overlaptrace.predict(traced(reducing), link="4x").predicted_critical_path
    assert totals(path, "name") == {("produce",): ms(10), ("beside",): ms(3), ("consume",): ms(2)}


def test_the_ranks_clocks_do_not_matter(traced):
    assert gain(traced(late, clock_skew_us=3e6), fix_straggler=1) == ms(5)


def test_launches_are_replayed_apart_and_averaged(folder_of, tmp_path):
    for number, step in enumerate((reducing, late)):
        (tmp_path / f"launch-{number}").mkdir()
        for file in folder_of(step).iterdir():
            (tmp_path / f"launch-{number}" / file.name).write_bytes(file.read_bytes())
    result = overlaptrace.predict(graph_of(tmp_path), fix_straggler=1)
    assert (result.ranks, result.replayed_step_ns, result.gain_ns) == (2, ms(22.5), ms(2.5))
    assert sum(item.time_ns for item in result.critical_path) == ms(22.5)
    assert result.launches == 2


@pytest.fixture(scope="module")
def jittery(tmp_path_factory):
    job = DDP(ranks=2, layers=2, steps=3, jitter=0.05, slow_loader={0: 2, 1: 2})
    return graph_of(simulate(job).write(tmp_path_factory.mktemp("jittery")))


def test_no_recorded_time_enters_but_each_ranks_first(jittery):
    edges = edges_of(jittery.graph)
    assert np.count_nonzero(edges.length[edges.source == NONE]) == 2


def test_no_row_has_slack_of_its_own(jittery):
    """Two constants a rank: for communication, and for the rest."""
    edges = edges_of(jittery.graph)
    for kind in (Kind.STREAM, Kind.LAUNCH, Kind.WAIT):
        assert 0 < len(set(edges.length[edges.kind == kind])) <= 4


def test_a_job_with_jitter_replays_within_a_thousandth(jittery):
    assert abs(jittery.fit.step_error_pct) < 0.1


def test_a_graph_that_misses_every_wait_is_refused(folder_of):
    with blind_to_waits(), pytest.raises(overlaptrace.InputError, match="does not show why"):
        overlaptrace.predict(graph_of(folder_of(reducing)))


def test_a_gain_is_one_replay_less_another(jittery):
    result = overlaptrace.predict(jittery, link="1x")
    assert result.replayed_step_ns != result.measured_step_ns
    assert (result.gain_ns, result.predicted_step_ns) == (0, result.replayed_step_ns)


@pytest.mark.parametrize("waits", ["recorded", "none"])
def test_kernels_inside_cuda_graphs(tmp_path, waits):
    job = Serving(ranks=2, layers=4, steps=3, activation_mb=4)
    run, faster = simulate(job), simulate(replace(job, link_gb_s=2 * job.link_gb_s))
    result = overlaptrace.predict(graph_of(run.write(tmp_path, waits=waits)), link="2x")
    assert result.predicted_step_ns == pytest.approx(faster.step_ns, rel=0.03)
    assert result.replayed_step_ns == pytest.approx(run.step_ns, rel=0.005)
    assert result.gain_ns == pytest.approx(run.step_ns - faster.step_ns, rel=0.2)


def test_one_gpu_without_communication(traced):
    def alone(host, _):
        kernel(host, "only", 4)

    assert gain(traced(alone, ranks=1), scale="only=0.25") == ms(3)


class TestMissingRanks:
    def test_unseen_waiting_stays_and_the_gain_is_a_bound(self, traced):
        """Rank 0 spends 13 ms in the all-reduce. Half of that is more than the true gain of 4."""
        result = overlaptrace.predict(traced(late, recorded=(0,)), link="2x")
        assert (result.replayed_step_ns, result.gain_ns) == (ms(25), ms(6.5))
        assert result.gain_is_bound
        assert "other ranks are taken to change alike" in " ".join(result.assumptions)

    def test_part_of_a_group_is_never_paired(self, traced):
        graph = traced(late, ranks=4, recorded=(0, 1))
        assert not (edges_of(graph.graph).kind == Kind.ARRIVAL).any()
        with pytest.raises(overlaptrace.InputError, match="Record every rank"):
            gain(graph, fix_straggler=1)


def test_an_outcome_goes_on_from_the_last_rough_gain_only_for_the_same_change(traced):
    graph, apply = traced(late), FixStraggler.apply
    with mock.patch.object(FixStraggler, "apply", autospec=True, side_effect=apply) as edit:
        assert graph.rough_gain_ns(FixStraggler((1,))) == ms(5)
        assert (graph.outcome([FixStraggler((1,))]).gain_ns, edit.call_count) == (ms(5), 1)
        assert graph.rough_gain_ns(FixStraggler((0,))) == ms(0)
        assert (graph.outcome([FixStraggler((1,))]).gain_ns, edit.call_count) == (ms(5), 3)


def test_past_the_largest_bucket_every_size_gains_alike(traced):
    """So the search for the best size may stop there."""

    def three_buckets(host, world):
        for _ in range(3):
            kernel(host, "gemm", 4)
            reduced = world.collective("all_reduce", 2 * MB, async_op=True)
        host.wait(reduced)

    graph = traced(three_buckets)
    assert largest_bucket_bytes(graph.graph) == 6 * MB
    small, *large = (graph.rough_gain_ns(Rebucket(size)) for size in (3, 6, 500))
    assert small > large[0] == large[1] == ms(-4)


def test_numbers_past_32_bits_stay_whole(folder_of):
    trace, far = overlaptrace.load(folder_of(reducing)), 2**40
    moved = trace.intervals.with_columns(grid=trace.intervals["grid"] + far)
    rows = graph_of(replace(trace, intervals=moved)).graph.rows
    assert sorted(rows["grid"].drop_nulls()) == sorted(moved["grid"].drop_nulls())
    assert rows["grid"].min() > far


def test_a_replay_is_reused_only_for_a_basis_that_gives_the_same_times(traced):
    replayed = traced(reducing).replayed
    graph, costs, outcomes = replayed.program, replayed.costs, set()
    for edge in np.flatnonzero(np.isin(edges_of(graph).kind, (Kind.WAIT, Kind.LAUNCH))):
        for known, other in ((Basis.POOLED, Basis.LOOSE), (Basis.TIGHT, Basis.TIGHT)):
            edges = edges_of(graph)
            edges.basis[edge] = known
            chains = Chains.of(
                [edges[: len(costs)], edges[len(costs) :]],
                np.arange(len(replayed.times) - 1),
                given=1,
            )
            first, second = (
                Replay.of(graph, chains, costs, basis) for basis in (Basis.POOLED, other)
            )
            derived = first.under(other)
            assert derived.times.tolist() == second.times.tolist()
            outcomes.add(derived.times is first.times)
    assert outcomes == {True, False}
