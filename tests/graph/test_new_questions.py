"""Other sizes, buckets, links and dropped calls, on jobs whose times are worked out by hand."""

import pytest

import overlaptrace
from overlaptrace import InputError
from overlaptrace.links.forms import parse_link
from tests.graph.programs import (
    IN_PROCESS,
    MB,
    gain,
    graph_of,
    kernel,
    late,
    ms,
    reducing,
    run_steps,
)
from tests.graph.trials import nccl_tests_output
from tests.simulator import Group, Machine
from tests.simulator.distributed import ProcessGroup
from tests.traces import ALL_REDUCE, GEMM, Builder

pytestmark = pytest.mark.slow
MIB = 1 << 20


def step_ns(graph, **changes):
    return overlaptrace.predict(graph, **changes).predicted_step_ns


def meshed(host, _):
    """On 4 ranks: a `tp` all-reduce of 4 ms among neighbours, then a `dp` one of 6."""
    first, column = host.rank // 2 * 2, host.rank % 2
    tp = Group(f"tp{first}", "mesh_tp", range(first, first + 2))
    ProcessGroup(host, tp).collective("all_reduce", 4 * MB)
    ProcessGroup(host, Group(f"dp{column}", "mesh_dp", range(column, 4, 2))).collective(
        "all_reduce", 6 * MB
    )


def hybrid(host, _):
    """The same, with gathers of 2 ms among the neighbours, which shard the weights."""
    first, column = host.rank // 2 * 2, host.rank % 2
    ProcessGroup(host, Group(f"s{first}", "mesh_dp_shard", range(first, first + 2))).collective(
        "all_gather", 4 * MB
    )
    ProcessGroup(host, Group(f"r{column}", "mesh_dp_replicate", range(column, 4, 2))).collective(
        "all_reduce", 6 * MB
    )


class TestWorldSize:
    @pytest.mark.parametrize(("ranks", "transfer_ms"), [(1, 0), (2, 8), (4, 12), (64, 15.75)])
    def test_the_bytes_on_the_link_follow_the_size(self, traced, ranks, transfer_ms):
        assert step_ns(traced(reducing), world_size=ranks) == ms(12 + max(transfer_ms, 3))

    @pytest.mark.parametrize(("job", "own_ms"), [(meshed, 4), (hybrid, 2)])
    def test_other_axes_keep_their_size(self, traced, job, own_ms):
        assert step_ns(traced(job, ranks=4), world_size=8) == ms(own_ms + 6 * 1.5)
        with pytest.raises(InputError, match="has 2 ranks, so give a multiple of 2"):
            step_ns(traced(job, ranks=4), world_size=7)

    def test_a_sharded_optimiser_shrinks(self, traced):
        def sharded(host, world):
            with host.range("Optimizer.step#AdamW.step"):
                world.collective("reduce_scatter", 8 * MB)
                kernel(host, "update", 12)

        assert step_ns(traced(sharded), world_size=8) == ms(8 * 7 / 8 + 3)

    def test_beyond_one_node_the_network_is_assumed_unless_it_is_given(self, traced):
        """The trace is like the preset for its H100s, whose nodes exchange about 320 GB/s."""

        def large(_, world):
            world.collective("all_reduce", 2000 * MB)

        graph = traced(large, ranks=8, link_gb_s=450)
        usual = overlaptrace.predict(graph, world_size=64)
        assert usual.predicted_step_ns == pytest.approx(2000 * 2 * 63 / 64 / 320 * 1e6, rel=0.05)
        assert "taken to be that of h100+ib400" in usual.assumptions[0]
        slow = overlaptrace.predict(graph, world_size=64, link="h100+ib100")
        assert slow.predicted_step_ns == pytest.approx(2000 * 2 * 63 / 64 / 100 * 1e6, rel=0.05)
        assert "taken to be" not in " ".join(slow.assumptions)
        with pytest.raises(InputError, match=r"h100\+ib400"):
            step_ns(graph, world_size=64, link="h100")

    def test_more_ranks_wait_longer_for_their_slowest(self, tmp_path):
        """Of 4 ranks the slowest is 1.03 deviations late, and of 64 it is 2.37."""

        def varying(host, world):
            late = [-1.03, -0.3, 0.3, 1.03][(host.rank + len(host.steps)) % 4]
            kernel(host, "work", 20 + late)
            world.collective("all_reduce", 4)

        graph = graph_of(run_steps(varying, steps=8, ranks=4).write(tmp_path))
        assert step_ns(graph, world_size=64) == ms(22.37, within=0.2)
        assert step_ns(graph, world_size=2) == ms(20.56, within=0.1)

    def test_a_rank_that_is_always_slow_gets_no_slower(self, tmp_path):
        graph = graph_of(run_steps(reducing, steps=4, slow_gpu={1: 1.5}).write(tmp_path))
        assert gain(graph, world_size=4) == ms(8 - 12)

    def test_among_fewer_ranks_a_slow_one_may_stay_or_go(self, traced):
        def one_late(host, world):
            host.work(5000 * (host.rank == 5))
            kernel(host, "work", 10)
            world.collective("all_reduce", 4)

        least, most = overlaptrace.predict(traced(one_late, ranks=8), world_size=2).gain_range_ns
        assert least < 0.1e6 < 4.9e6 < most

    def test_a_file_of_one_node_does_not_pass_for_the_network(self, traced, tmp_path):
        (log := tmp_path / "node.log").write_text(nccl_tests_output(Machine(ranks=8)))
        notes = [
            " ".join(overlaptrace.predict(traced(reducing), world_size=n, link=log).assumptions)
            for n in (8, 16)
        ]
        assert ["measured one node" in each for each in notes] == [False, True]

    def test_a_job_with_no_replicas_is_refused(self, traced):
        def split(host, _):
            ProcessGroup(host, Group("1", "mesh_tp", range(2))).collective("all_reduce", MB)

        with pytest.raises(InputError, match="no call here is on the dp or fsdp axis"):
            step_ns(traced(split), world_size=4)


def bucketed(bucket_mb, hooks=True):
    """Eight gradients of 2 MiB, one every 3 ms. A bucket takes 0.5 ms and 1 ms for each MiB."""

    def step(host, world):
        pending, filled = [], 0
        with host.range("backward"):
            for number in range(8):
                kernel(host, GEMM, 3)
                filled += 2
                with host.op(
                    "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"
                ):
                    if hooks:
                        kernel(host, "copy into the bucket", 0.003)
                    if filled >= bucket_mb or number == 7:
                        pending.append(world.collective("all_reduce", filled * MIB, async_op=True))
                        filled = 0
        for each in pending:
            host.wait(each)
        kernel(host, "update", 1)

    return step


class TestBuckets:
    LINK = (("link_gb_s", MIB / MB), ("link_latency_us", 500))

    @pytest.mark.parametrize("hooks", [True, False])
    def test_they_split_and_merge_as_gradients_become_ready(self, traced, hooks):
        """24 ms of compute, what is left to send, and the update. Traced with 6, 6 and 4 MiB."""
        graph = traced(bucketed(6, hooks), waits="none", **dict(self.LINK))
        tails_ms = {2: 2.5, 0.1: 2.5, 4: 4.5, 7: 8.5, 16: 16.5, 1000: 16.5}
        tails_ms[10] = 15 + 10.5 + 6.5 - 24  # The second bucket queues behind the first.
        found = {size: step_ns(graph, bucket_mb=size) for size in tails_ms}
        assert found == {size: ms(25 + tail, within=0.15) for size, tail in tails_ms.items()}
        assert gain(graph, bucket_mb=6) == ms(0, within=0.02)
        assert (
            "each backward GEMM" in " ".join(overlaptrace.predict(graph, bucket_mb=2).assumptions)
        ) != hooks

    def test_new_buckets_take_other_changes(self, traced):
        """One bucket of 16 MiB, among 4 ranks, on a link twice as fast."""
        graph = traced(bucketed(6), **dict(self.LINK))
        assert step_ns(graph, bucket_mb=16, world_size=4, link="2x") == ms(25 + 0.5 + 12)

    def test_a_job_without_them_is_refused(self, traced):
        with pytest.raises(InputError, match="no gradient buckets"):
            step_ns(traced(lambda _, world: world.collective("all_gather", MB)), bucket_mb=25)


class TestDrop:
    @pytest.mark.parametrize("waits", ["recorded", "none"])
    def test_what_waited_for_a_dropped_call_goes_on(self, traced, waits):
        assert gain(traced(reducing, waits=waits), drop="all_reduce") == ms(5)
        assert gain(traced(reducing, waits=waits), drop="produce") == ms(10)

    @pytest.mark.parametrize("waits", ["recorded", "none"])
    def test_the_calls_ahead_of_it_are_still_waited_for(self, traced, waits):
        def two(host, world):
            kernel(host, "produce", 1)
            world.collective("all_reduce", 8 * MB, async_op=True)
            host.wait(world.collective("all_reduce", 3 * MB, async_op=True))
            kernel(host, "consume", 2)

        assert gain(traced(two, waits=waits), drop="all_reduce & nth:2") == ms(3)

    def test_the_host_no_longer_makes_the_calls(self, traced):
        """Each of 50 calls costs the host 40 µs, and the device nothing."""

        def chatty(host, world):
            for _ in range(50):
                world.collective("all_reduce", 4)
            kernel(host, "work", 5)

        assert gain(traced(chatty), drop="all_reduce") == ms(2)

    def test_a_range_with_no_call_in_it(self, traced):
        with pytest.raises(InputError, match="use --scale-host"):
            gain(traced(late), drop="load")

    def test_a_group_drops_a_call_together(self, traced):
        result = overlaptrace.predict(traced(reducing), drop="all_reduce & rank:0")
        assert (result.gain_ns, "on every rank" in result.assumptions[0]) == (ms(5), True)


class TestLinks:
    @pytest.mark.parametrize(
        ("links", "time_ms"),
        [
            ("tp=2x", 2 + 6),
            (["dp=3GB/s", "tp=0.5x"], 8 + 2),
            (["2x", "dp=1x"], 2 + 6),
            ({"DP": "16Gbps"}, 4 + 3),
            (["16Gb/s", "2GB/s"], 2 + 3),
        ],
        ids=str,
    )
    def test_each_axis_can_have_its_own(self, traced, links, time_ms):
        assert step_ns(traced(meshed, ranks=4), link=links) == ms(time_ms)

    def test_an_axis_that_the_job_lacks(self, traced):
        with pytest.raises(InputError, match=r"'ep' matches no axis\. The nearest are .*'dp'"):
            step_ns(traced(meshed, ranks=4), link="ep=2x")

    def test_a_preset_and_a_file(self, traced, tmp_path):
        graph, log = traced(meshed, ranks=4), tmp_path / "our=cluster.log"
        preset = parse_link("a100").time_ns("all_reduce", 6 * MB, range(0, 4, 2))
        assert step_ns(graph, link="dp=a100") == ms(4 + preset / 1e6, within=0.06)
        log.write_text(nccl_tests_output(Machine(ranks=2, link_gb_s=2, link_latency_us=1000)))
        assert step_ns(graph, link=log) == ms(1 + 2 + 1 + 3, within=0.2)

    def test_waiting_in_a_small_unmatched_call_is_not_the_links(self, tmp_path):
        """A broadcast of 4 kB takes 10 µs, and then 4 ms in which its root is late."""
        trace, start = Builder(world_size=2), 0
        sizes = {
            "Collective name": "broadcast",
            "In msg nelems": 1024,
            "Out msg nelems": 1024,
            "dtype": "Float",
            "Group size": 2,
        }
        for number, time in enumerate([10, 4000, 4000, 4000]):
            trace.step(number, start, start + 100)
            name = ALL_REDUCE.replace("AllReduce", "Broadcast")
            trace.kernel(name, start + 10, start + 10 + time, launch=start + 5, args=sizes)
            trace.kernel("work", start + 10 + time, start + 9000 + time, launch=start + 20)
            start += 9000 + time
        assert 0 <= gain(graph_of(trace.write(tmp_path / "t.json")), link="2x") < 10_000

    def test_explain_names_transfers_that_are_too_slow_for_the_jobs_link(self, folder_of):
        def found(link):
            result = overlaptrace.explain(folder_of(reducing), link=link, settings=IN_PROCESS)
            return [each for each in result.findings if each.code == "slow_link"]

        (finding,) = found("2GB/s")
        assert (finding.predicted_gain_ns, finding.change[0]) == (ms(4), "--link")
        assert found("1GB/s") == found(None) == []
        with pytest.raises(InputError, match="not a factor"):
            found("2x")


class TestOneRankOfTwo:
    """Its all-reduce takes 13 ms, of which an unknown part, here 5, is waiting."""

    @pytest.mark.parametrize(
        ("changes", "true_ms"),
        [
            ({"world_size": 4}, -4),
            ({"link": "500MB/s"}, -8),
            ({"link": "2x", "scale": "consume=10"}, 4 - 18),
            ({"link": "0.5x", "scale": "produce=0"}, -8 + 10),
        ],
        ids=str,
    )
    def test_the_range_holds_the_truth_and_no_bound_is_claimed(self, traced, changes, true_ms):
        result = overlaptrace.predict(traced(late, recorded=(0,)), **changes)
        assert result.gain_range_ns[0] < true_ms * MB < result.gain_range_ns[1]
        assert not result.gain_is_bound

    def test_a_slower_link_alone_has_a_bound(self, traced):
        result = overlaptrace.predict(traced(late, recorded=(0,)), link="0.5x")
        assert (result.gain_range_ns, result.gain_is_bound) == ((ms(-13), 0), True)


class TestRepeatedFlags:
    @pytest.mark.parametrize(
        ("changes", "gain_ms"),
        [
            ({"scale": ["produce=0.5", "produce=.50"]}, 5),
            ({"scale": ["produce=0.5", "layer 1=0.5"]}, 5),
            ({"scale": ["produce | consume=0.5", "consume=2"]}, 5 - 2),
            ({"scale": ["consume=2", "produce | consume=0"]}, 10 - 2),
            ({"link": ["2x", "2.0X"]}, 4),
            ({"as_reduce_scatter": ["all_reduce", "gradients"]}, 4),
            ({"move": [("beside", "before", "produce")] * 2}, -3),
        ],
        ids=str,
    )
    def test_one_value_counts_once_and_the_narrower_choice_wins(self, traced, changes, gain_ms):
        assert gain(traced(reducing), **changes) == ms(gain_ms)

    @pytest.mark.parametrize(
        "changes",
        [
            {"scale": ["produce=0.5", "produce=0.7"]},
            {"scale": ["produce=0.5", "layer 1=0.7"]},
            {"scale": ["produce | beside=0.5", "beside | consume=0.7"]},
            {"scale_host": ["gradients=0.5", "grad*=2"]},
            {"link": ["2x", "50GB/s"]},
            {"link": ["dp=2x", "dp=3x"]},
            {"bucket_mb": [25, 50]},
            {"unprofiled_step": ["19ms", "20ms"]},
            {"move": [("beside", "before", "produce"), ("beside", "after", "consume")]},
        ],
        ids=str,
    )
    def test_a_contradiction_is_refused(self, traced, changes):
        with pytest.raises(InputError, match="give one thing two values"):
            gain(traced(reducing), **changes)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("world_size", each) for each in (0, -8, 2.5, "8,,16", "many", 10**7, True)),
        *(("bucket_mb", each) for each in (0, -1, "nan", "25 apples")),
        *(("unprofiled_step", each) for each in (0, -5, "0ms", float("nan"), "fast")),
    ],
    ids=str,
)
def test_a_value_that_is_no_size_or_time(flag, value):
    with pytest.raises(InputError, match=f"--{flag.replace('_', '-')}"):
        overlaptrace.predict("never read", **{flag: value})
