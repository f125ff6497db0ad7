"""Each change, on a job whose gain is worked out by hand. `programs` gives the times."""

import pytest

import overlaptrace
from overlaptrace import InputError
from overlaptrace.analysis.graph.edges import Basis
from tests.graph.programs import (
    MB,
    badly_ordered,
    gain,
    graph_of,
    kernel,
    late,
    ms,
    reducing,
    run_steps,
)
from tests.traces import ALL_REDUCE, GEMM, Builder

pytestmark = pytest.mark.slow

every_recording = pytest.mark.parametrize("waits", ["recorded", "stream", "none"])


@every_recording
@pytest.mark.parametrize(
    ("changes", "gain_ms"),
    [
        ({"link": "2x"}, 4),
        ({"link": "4x"}, 5),  # Then `beside` is longer than the transfer.
        ({"link": "0.5x"}, -8),
        ({"link": "2GB/s"}, 4),
        ({"link": "4Gbit/s"}, -8),
        ({"as_reduce_scatter": "gradients"}, 4),
        ({"scale": "produce=0.5"}, 5),
        ({"scale": {"beside": 0}}, 0),
        ({"scale": {"beside": 4}}, -4),
        ({"scale": "all_reduce=0.75"}, 2),
        ({"hide": "all_reduce"}, 2),  # The step's end still waits for it.
        # Gains do not add up.
        ({"link": "4x", "scale": "beside=0"}, 6),
        ({"link": "2x", "as_reduce_scatter": "all_reduce"}, 5),
        ({"link": "2x", "hide": "all_reduce"}, 5),
        ({"link": "0.5x", "as_reduce_scatter": "all_reduce"}, 0),
        ({"link": "500MB/s", "scale": "all_reduce=0.5"}, 0),
    ],
    ids=str,
)
def test_gains(traced, waits, changes, gain_ms):
    result = overlaptrace.predict(traced(reducing, waits=waits), **changes)
    assert result.gain_ns == ms(gain_ms)
    assert result.predicted_step_ns == ms(20 - gain_ms)
    assert result.gain_range_ns[0] <= result.gain_ns <= result.gain_range_ns[1]
    assert result.gain_is_bound == ("hide" in changes)


@pytest.mark.parametrize(
    ("changes", "gain_ms"),
    [
        ({"link": "2x"}, 4),  # The 5 ms that rank 0 waits in the call are not the link's.
        ({"fix_straggler": 1}, 5),
        ({"fix_straggler": True}, 5),
        ({"host": "2x"}, 2.5),
        ({"scale_host": {"load": 0.2}}, 4),
        ({"scale": "produce & rank:0=0"}, 0),
        ({"scale": "produce & rank:1=0"}, 5),
        ({"fix_straggler": 1, "link": "2x"}, 9),
        ({"fix_straggler": 1, "scale_host": "load=0"}, 5),
    ],
    ids=str,
)
def test_gains_with_a_late_rank(traced, changes, gain_ms):
    assert gain(traced(late), **changes) == ms(gain_ms, within=0.15)


class TestLink:
    def test_latency_stays(self, traced):
        def two_sizes(_, world):
            world.collective("all_reduce", 2 * MB)
            world.collective("all_reduce", 6 * MB)

        graph = traced(two_sizes, link_latency_us=1000)
        assert graph.replayed.step_ns == ms(10)
        assert gain(graph, link="2x") == gain(graph, link="2GB/s") == ms(4)

    def test_a_rate_is_bus_bandwidth(self, traced):
        """Among 4 ranks an all-reduce puts 1.5 times its 8 MB on each link."""
        assert gain(traced(reducing, ranks=4), link="3GB/s") == ms(12 - 4)

    def test_without_sizes_the_gain_is_a_bound_and_a_rate_is_refused(self, traced):
        def unsized(host, _):
            host.collective("all_reduce", host.world, 8 * MB)

        result = overlaptrace.predict(traced(unsized), link="2x")
        assert (result.gain_ns, result.gain_is_bound) == (ms(4), True)
        with pytest.raises(InputError, match="Give a factor"):
            gain(traced(unsized), link="2GB/s")


class TestStraggler:
    def test_a_slow_gpu_takes_its_peers_median(self, traced):
        def uneven(host, world):
            kernel(host, "work", [4, 5, 6, 20][host.rank])
            world.collective("all_reduce", MB)

        graph = traced(uneven, ranks=4)
        assert gain(graph, fix_straggler=3) == ms(20 - 6)
        assert gain(graph, fix_straggler=[2, 3]) == ms(20 - 5)
        assert gain(graph, fix_straggler=True) == ms(20 - 5.5)
        assert gain(graph, fix_straggler=0) == ms(0)

    def test_the_other_ranks_slowness_stays(self, traced):
        def in_turn(host, world):
            for slow in (0, 1):
                kernel(host, "work", 6 if host.rank == slow else 2)
                world.collective("all_reduce", MB)

        assert gain(traced(late), fix_straggler=0) == ms(0)
        assert gain(traced(in_turn), fix_straggler=0) == ms(4)

    def test_work_that_only_the_slow_rank_does_goes(self, traced):
        def logging(host, world):
            if host.rank == 1:
                kernel(host, "histogram", 7)
            reducing(host, world)

        assert gain(traced(logging), fix_straggler=1) == ms(7)

    @pytest.mark.parametrize("rank", [3, True])
    @pytest.mark.parametrize("shown_by", ["grid", "other kernels", "more kernels"])
    def test_uneven_work_is_shared_out_and_keeps_its_total(self, traced, shown_by, rank):
        """Three ranks have 4 ms of `attention`, and one 12. Even shares are 6."""

        def uneven(host, world):
            pieces = 3 if host.rank == 3 else 1
            if shown_by == "more kernels":
                for _ in range(pieces):
                    kernel(host, "attention", 4)
            else:
                host.launch("attention", 4000 * pieces, 100 * (pieces if shown_by == "grid" else 1))
            if shown_by == "other kernels":
                kernel(host, "mlp", 3)
                kernel(host, "norm", 1)
            world.collective("all_reduce", MB)

        result = overlaptrace.predict(traced(uneven, ranks=4), fix_straggler=rank)
        assert result.gain_ns == ms(12 - 6)
        assert "keeps its total" in result.assumptions[0]
        # With one grid for all, that kernel may just be slow on that rank, and 8 ms would go.
        assert (result.gain_range_ns[1] >= 7.9e6) == (shown_by == "other kernels")

    def test_a_slow_gpu_with_more_work_loses_its_slowness_and_shares_the_work(self, tmp_path):
        """Rank 1 takes 2 * (9 + 4) ms against 3 + 4. At full speed and in equal shares: 6 + 4."""

        def both(host, world):
            host.launch("attention", [3000, 9000][host.rank], [100, 300][host.rank])
            kernel(host, "mlp", 4)
            world.collective("all_reduce", MB)

        run = run_steps(both, slow_gpu={1: 2})
        result = overlaptrace.predict(graph_of(run.write(tmp_path)), fix_straggler=1)
        assert result.gain_ns == ms(26 - 10)
        assert "gets its peers' speed" in result.assumptions[0]

    @pytest.mark.parametrize(("grid", "stage_ms"), [(1000, 4), (200, 2)], ids=["heavy", "slow"])
    def test_a_stage_hands_its_work_to_the_others_unless_its_gpu_is_slow(
        self, traced, grid, stage_ms
    ):
        """Five batches pass through stages of 2, 10, 2 and 2 ms: 16, and 10 for each other."""

        def pipeline(host, world):
            for _ in range(5):
                if host.rank:
                    host.wait(world.transfer("recv", host.rank - 1, 4))
                host.launch("layer", *((10_000, grid) if host.rank == 1 else (2000, 200)))
                if host.rank < 3:
                    world.transfer("send", host.rank + 1, 4)
            world.collective("all_reduce", 4)

        result = overlaptrace.predict(traced(pipeline, ranks=4), fix_straggler=1)
        assert (result.base_step_ns, result.predicted_step_ns) == (
            ms(56, 0.2),
            ms(8 * stage_ms, 0.3),
        )

    def test_a_stall_that_comes_once_makes_no_slow_rank(self, traced):
        def stalling(host, world):
            kernel(host, "work", 800 if (host.rank, len(host.steps)) == (1, 3) else 10)
            world.collective("all_reduce", MB)

        assert gain(traced(stalling, steps=6), fix_straggler=True) == ms(0)

    def test_an_absent_rank(self, traced):
        with pytest.raises(InputError, match=r"no rank 7\. The ranks here are 0"):
            gain(traced(late), fix_straggler=7)


class TestMove:
    @every_recording
    @pytest.mark.parametrize(
        "move",
        [{"move": "unrelated", "after": "produce"}, {"move": "produce", "before": "unrelated"}],
        ids=["after", "before"],
    )
    def test_work_moves_beside_the_transfer(self, traced, waits, move):
        """`produce` 10, then `unrelated` 6 and `beside` 3 cover the all-reduce, then 2."""
        result = overlaptrace.predict(traced(badly_ordered, waits=waits), **move)
        assert (result.replayed_step_ns, result.predicted_step_ns) == (ms(26), ms(21))
        assert "do not need each other" in result.assumptions[0]

    def test_a_collective_moves_against_another_stream(self, traced):
        graph = traced(badly_ordered)
        assert gain(graph, move="all_reduce", before="produce") == ms(5)
        assert gain(graph, move="all_reduce", after="beside") == ms(-3)

    def test_the_step_still_waits_for_what_was_moved_to_its_end(self, traced):
        assert gain(traced(badly_ordered), move="unrelated", after="consume") == ms(0)

    def test_moves_combine(self, traced):
        moves = [("unrelated", "after", "produce"), ("beside", "before", "produce")]
        assert gain(traced(badly_ordered), move=moves) == ms(26 - (3 + 10 + 8 + 2))

    @every_recording
    def test_a_cycle_is_refused_and_named(self, traced, waits):
        with pytest.raises(InputError, match="makes a cycle") as caught:
            gain(traced(reducing, ranks=2, waits=waits), move="produce", after="consume")
        assert all(name in str(caught.value) for name in ("layer 1", "all_reduce", "consume"))
        assert "layer 2" not in str(caught.value)

    def test_an_anchor_on_the_wrong_side(self, traced):
        with pytest.raises(InputError, match="in no step followed by"):
            gain(traced(reducing), move="consume", after="produce")


def gathering(host, world):
    """21 ms: three times a blocking gather of 2, and a GEMM of 5."""
    for _ in range(3):
        world.collective("all_gather", 4 * MB)
        kernel(host, GEMM, 5)


def scattering(host, world):
    """A GEMM of 6, and a blocking reduce-scatter of 4."""
    kernel(host, GEMM, 6)
    world.collective("reduce_scatter", 8 * MB)


@pytest.mark.parametrize(
    ("step", "changes", "gain_ms", "is_bound"),
    [
        (gathering, {"prefetch": "all_gather"}, 4, False),  # All but the first.
        (gathering, {"issue_early": "all_gather"}, 4, False),
        (gathering, {"hide": "all_gather"}, 6, True),
        (scattering, {"hide": "reduce_scatter"}, 0, True),
    ],
)
def test_blocking_collectives(traced, step, changes, gain_ms, is_bound):
    result = overlaptrace.predict(traced(step), **changes)
    assert (result.gain_ns, result.gain_is_bound) == (ms(gain_ms, within=0.15), is_bound)


def gemm_and_collective(kind, size_mb, pieces=None):
    """A GEMM of 6 ms after a gather, or before a reduce-scatter, as a schedule would run them.

    With `pieces`, the GEMM is cut into that many and the collective into one fewer, as in a ring:
    a rank's own piece is never sent.
    """

    def blocking(host, world):
        if kind == "all_gather":
            world.collective(kind, size_mb * MB)
        kernel(host, GEMM, 6)
        if kind == "reduce_scatter":
            world.collective(kind, size_mb * MB)

    def chunked(host, world):
        def send():
            return world.collective(kind, size_mb * MB // (pieces - 1), async_op=True)

        if kind == "all_gather":
            for arrival in [send() for _ in range(pieces - 1)]:
                kernel(host, GEMM, 6 / pieces)
                host.wait(arrival)
        else:
            for _ in range(pieces - 1):
                kernel(host, GEMM, 6 / pieces)
                send()
        kernel(host, GEMM, 6 / pieces)

    return chunked if pieces else blocking


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter"])
@pytest.mark.parametrize(("ranks", "size_mb"), [(2, 4), (2, 16), (4, 4), (4, 16)])
def test_overlap_gains_what_the_chunked_schedule_does_in_a_rerun(traced, kind, ranks, size_mb):
    """With 4 MB the GEMM is the longer, and with 16 the transfer."""
    before = gemm_and_collective(kind, size_mb)
    old, new = (
        run_steps(step, ranks=ranks).step_ns
        for step in (before, gemm_and_collective(kind, size_mb, pieces=ranks))
    )
    result = overlaptrace.predict(traced(before, ranks=ranks), overlap=kind)
    assert (result.gain_ns, result.gain_is_bound) == (ms((old - new) / 1e6, within=0.2), False)


@pytest.mark.parametrize("buckets", [2, 4, 16])
def test_issue_early_bounds_a_rerun_that_reduces_in_buckets(traced, buckets):
    """The last of 16 pieces of 4 ms stays exposed."""

    def bucketed(host, world):
        for _ in range(buckets):
            kernel(host, GEMM, 6 / buckets)
            world.collective("reduce_scatter", 8 * MB // buckets, async_op=True)

    result = overlaptrace.predict(traced(scattering), issue_early="reduce_scatter")
    rerun = run_steps(scattering).step_ns - run_steps(bucketed).step_ns
    assert (result.gain_ns, result.gain_is_bound) == (ms(3.75, within=0.05), True)
    assert ms(4 - 4 / buckets) == rerun <= result.gain_ns


def test_a_collective_that_waited_for_sms(tmp_path):
    trace = Builder().step(0, 0, 100).kernel("first", 10, 1000, launch=5).wait(20, on=7)
    trace.kernel("fills", 1000, 6000, launch=10).kernel(ALL_REDUCE, 5990, 8000, launch=20)
    graph = graph_of(trace.write(tmp_path / "t.json"))
    result = overlaptrace.predict(graph, free_sms="fills")
    assert (result.gain_ns, result.gain_is_bound) == (ms(2), True)
    assert gain(graph, scale="fills=0.2") == ms(4)
    with pytest.raises(InputError, match="nothing waited for SMs"):
        gain(graph, free_sms="first")


def test_waits_that_delayed_nothing_widen_the_range(traced):
    """A hidden all-reduce of 2 ms becomes one of 8. Timing does not show who waits for it."""

    def hidden(host, world):
        kernel(host, "produce", 1)
        reduced = world.collective("all_reduce", 2 * MB, async_op=True)
        kernel(host, "beside", 3)
        host.wait(reduced)
        kernel(host, "consume", 6)

    recorded = overlaptrace.predict(traced(hidden), link="0.25x")
    assert recorded.gain_range_ns == (ms(-5.4), ms(-4.6))  # The model's own 8 %.
    inferred = overlaptrace.predict(traced(hidden, waits="none"), link="0.25x")
    assert (inferred.gain_ns, inferred.gain_range_ns) == (ms(-5), (ms(-5.4), ms(0)))
    assert "inferred from timing" in " ".join(inferred.assumptions)


def test_nccls_own_waits_are_not_taken_for_the_compute_streams(traced):
    """Two all-reduces of 2 ms hide behind 5 ms each. At 8 ms each, `update` runs from 17."""

    def buckets(host, _):
        side, internal, done = 13, 17, []
        kernel(host, "first", 1)
        for _ in range(2):
            ready = host.record()
            with host.on_stream(side):
                host.wait(ready)
                with host.range("nccl:all_reduce"):
                    host.collective("all_reduce", host.world, 2 * MB)
                    done.append(host.record())
                    with host.on_stream(internal):
                        host.wait(done[-1])
            kernel(host, "backward", 5)
        for event in done:
            host.wait(event)
        kernel(host, "update", 1)

    graph = traced(buckets, waits="none")
    waits = graph.graph.waits.filter(basis=Basis.POOLED.value)
    assert set(graph.graph.rows["name"].gather(waits["row"])) & {"backward", "update"} == {"update"}
    assert overlaptrace.predict(graph, scale="all_reduce=4").predicted_step_ns == ms(18)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"link": "fast"}, "--link fast: expected"),
        ({"link": "0x"}, "--link 0x: expected"),
        ({"link": "nanx"}, "--link nanx: expected"),
        ({"host": "-1x"}, "--host -1x: expected"),
        ({"scale": "produce"}, "expected NAME=FACTOR"),
        ({"scale": {"produce": -1}}, "expected NAME=FACTOR"),
        ({"scale": {"produce": 1e30}}, "expected NAME=FACTOR"),
        ({"move": "produce"}, "one --after or one --before"),
        ({"after": "produce"}, "one --after or one --before"),
        ({"move": "produce", "after": "produce"}, "Name two things"),
        ({"hide": "produce"}, "selects no communication. The collectives here: all_reduce"),
        ({"prefetch": "all_reduce"}, "no step has two calls"),
        ({"overlap": "all_reduce"}, "no GEMM beside it"),
    ],
    ids=str,
)
def test_a_change_that_cannot_be_made(traced, changes, message):
    with pytest.raises(InputError, match=message):
        gain(traced(reducing), **changes)


def test_only_an_all_reduce_becomes_a_reduce_scatter(traced):
    with pytest.raises(InputError, match="selects no all-reduce"):
        gain(traced(gathering), as_reduce_scatter="all_gather")


def test_overlap_sees_the_gemm_as_other_changes_left_it(traced):
    """A GEMM that takes no time hides nothing, and one twice as long hides the whole 4 ms."""
    graph, overlap = traced(scattering), {"overlap": "reduce_scatter"}
    assert gain(graph, **overlap) == ms(3)
    assert gain(graph, **overlap, scale={"category:gemm": 0}) == ms(6)
    assert gain(graph, **overlap, scale={"category:gemm": 2}) == ms(-6 + 4)


def test_a_first_step_that_starts_from_the_old_schedule_does_not_count(traced):
    """Without the sync the host loads during the step before, which the first step cannot."""

    def loading(host, _):
        host.work(3000)
        kernel(host, "work", 10)

    graph = traced(loading, ranks=1, steps=4)
    assert gain(graph, remove_sync="cudaDeviceSynchronize") == ms(3)
