from random import Random

import pytest

import overlaptrace
from overlaptrace.analysis.ranks.matching import match_ranks
from tests.traces import (
    ALL_GATHER,
    ALL_REDUCE,
    GEMM,
    SEND_RECV,
    Builder,
    calls_of,
    codes,
    message,
    nccl,
)


def job(folder, arrivals, *, world_size=4, name=ALL_REDUCE, args=None, calls=3):
    """Every call moves data for 100 µs after the last arrival. No two clocks agree."""
    for rank, arrival in arrivals.items():
        builder = Builder(rank, world_size, offset=rank * 7_777_777)
        for call in range(calls):
            start = 1000 * call
            builder.kernel(GEMM, start, start + arrival)
            end = start + max(arrivals.values()) + 100
            builder.kernel(name, start + arrival, end, args=args(rank, call) if args else {})
        builder.write(folder / f"{rank}.json")
    return overlaptrace.explain(folder)


ARRIVALS = {0: 10, 1: 20, 2: 400, 3: 10}


@pytest.mark.parametrize(
    ("name", "collective", "factor"),
    [(ALL_REDUCE, "allreduce", 1.5), (ALL_GATHER, "allgather", 0.75)],
)
@pytest.mark.parametrize("numbered", [True, False])
def test_waiting_transfer_and_bandwidth(tmp_path, name, collective, factor, numbered):
    def args(rank, call):
        return message(collective, 1_000_000, ranks=4, **({"Seq": call} if numbered else {}))

    explanation = job(tmp_path, ARRIVALS, name=name, args=args)
    (row,) = explanation.collectives
    assert (row.matched_calls, row.straggler) == (12, 2)
    assert (row.transfer_ns, row.wait_ns) == (12 * 100_000, 3 * (390 + 380 + 390) * 1000)
    assert row.algorithm_bytes_per_s == pytest.approx(1e10)
    assert row.bus_bytes_per_s == pytest.approx(factor * 1e10)
    (finding,) = (each for each in explanation.findings if each.code == "straggler")
    assert "Rank 2" in finding.message
    assert finding.at_stake_ns == row.wait_ns


def test_no_straggler_when_ranks_take_turns_being_last(tmp_path):
    for rank in range(2):
        builder = Builder(rank, 2)
        for call in range(4):
            late = call % 2 == rank
            builder.kernel(ALL_REDUCE, 1000 * call + 400 * late, 1000 * call + 500)
        builder.write(tmp_path / f"{rank}.json")
    explanation = overlaptrace.explain(tmp_path)
    assert explanation.collectives[0].wait_ns == 4 * 400_000
    assert [(each.code, each.at_stake_ns) for each in explanation.findings] == [
        ("uneven_arrivals", 4 * 400_000)
    ]


def test_a_slow_node_is_named_and_is_no_matter_of_buckets(tmp_path):
    arrivals = {rank: 800 if rank >= 4 else 200 for rank in range(8)}
    straggler, buckets = job(tmp_path, arrivals, world_size=8, calls=1).findings
    assert "ranks 4-7 are stragglers" in straggler.message
    assert straggler.at_stake_ns == 4 * 600_000
    assert buckets.at_stake_ns == 8 * 100_000  # The transfer, and none of the waiting.


def test_sibling_groups_share_a_row_and_other_groups_do_not(tmp_path):
    for rank in range(4):
        builder = Builder(rank, 4)
        for group, start, length in ((f"tp{rank // 2}", 0, 10), (f"dp{rank % 2}", 100, 100)):
            args = message("allreduce", 1_000_000, **{"Process Group Name": group})
            builder.kernel(ALL_REDUCE, start, start + length, args=args)
        builder.write(tmp_path / f"{rank}.json")
    rows = overlaptrace.explain(tmp_path).collectives
    assert [(row.calls, row.algorithm_bytes_per_s) for row in rows] == [(4, 1e10), (4, 1e11)]


def test_a_missing_rank_could_be_the_last_one(tmp_path):
    explanation = job(tmp_path, {0: 10, 1: 400})
    (row,) = explanation.collectives
    assert (row.matched_calls, row.wait_ns, row.straggler) == (0, None, None)
    assert "ranks that were not recorded" in explanation.warnings[-1].message


def test_a_complete_subgroup_is_matched_although_other_ranks_are_missing(tmp_path):
    explanation = job(tmp_path, {0: 10, 1: 400}, args=lambda *_: message("allreduce", 8, ranks=2))
    assert explanation.collectives[0].straggler == 1


def test_unequal_counts_are_not_matched_by_order(tmp_path):
    Builder(0, 2).kernel(ALL_REDUCE, 0, 50).kernel(ALL_REDUCE, 90, 99).write(tmp_path / "0.json")
    Builder(1, 2).kernel(ALL_REDUCE, 90, 99).write(tmp_path / "1.json")
    explanation = overlaptrace.explain(tmp_path)
    assert explanation.collectives[0].matched_calls == 0
    assert "unmatched_collectives" in codes(explanation)


def test_calls_that_cannot_have_met_are_not_matched(tmp_path):
    for rank, starts in enumerate([(0, 1000, 2000), (0, 1000, 5000)]):
        builder = Builder(rank, 2)
        for start in starts:
            builder.kernel(ALL_REDUCE, start, start + 100)
        builder.write(tmp_path / f"{rank}.json")
    explanation = overlaptrace.explain(tmp_path)
    assert explanation.collectives[0].matched_calls == 4
    assert "do not line up" in explanation.warnings[-1].message


def test_a_root_that_leaves_a_broadcast_early_is_no_straggler(tmp_path):
    for rank, (start, end) in enumerate([(200, 220), (1600, 1800)]):
        builder = Builder(rank, 2).kernel(ALL_REDUCE, 0, 100).kernel(nccl("Broadcast"), start, end)
        builder.write(tmp_path / f"{rank}.json")
    (row,) = (r for r in overlaptrace.explain(tmp_path).collectives if r.collective == "broadcast")
    assert (row.matched_calls, row.wait_ns, row.straggler) == (2, 0, None)


def matching(folder):
    trace = overlaptrace.load(folder)
    return match_ranks([calls_of(trace)], trace.source.world_size)


def reasons(result):
    return dict(result.calls["unmatched"].value_counts().iter_rows())


def irregular_job(folder, windows, *, clock=5_000_000, groups=None, args=None, seed=1):
    """Each rank captures its window of 40 all-reduces of 30 µs, to which ranks come at random."""
    random = Random(seed)
    ranks = range(len(windows))
    builders = [Builder(rank, len(windows), offset=rank * clock) for rank in ranks]
    for members in groups or [ranks]:
        now = 0
        for call in range(40):
            arrivals = {rank: now + random.randrange(100, 400) for rank in members}
            end = max(arrivals.values()) + 30
            for rank in members:
                if call in windows[rank]:
                    builders[rank].kernel(GEMM, now, arrivals[rank])
                    own = args(rank, call) if args else {}
                    builders[rank].kernel(ALL_REDUCE, arrivals[rank], end, args=own)
            now = end
    for rank, builder in enumerate(builders):
        builder.write(folder / f"{rank}.json")
    return matching(folder)


@pytest.mark.parametrize("clock", [0, 5_000_000])
@pytest.mark.parametrize(
    ("windows", "common"),
    [
        ([range(37), range(3, 40)], 34),
        ([range(9, 40), range(25)], 16),
        ([range(40), range(5, 30), range(2, 33), range(40)], 25),
    ],
)
def test_ranks_that_captured_different_iterations_are_realigned(tmp_path, windows, common, clock):
    result = irregular_job(tmp_path, windows, clock=clock)
    matched = result.calls.drop_nulls("collective_id")
    assert sorted(matched["collective_id"]) == sorted(list(range(common)) * len(windows))
    assert set(matched["transfer_ns"]) == {30_000}
    assert [own.offset_ns for own in result.clocks.values()] == [
        -1000 * clock * rank for rank in range(len(windows))
    ]


@pytest.mark.parametrize("seed", range(5))
def test_ranks_with_no_iteration_in_common_are_not_matched(tmp_path, seed):
    result = irregular_job(tmp_path, [range(20), range(20, 40)], seed=seed)
    assert reasons(result) == {"times": 40}


@pytest.mark.parametrize("clock", [0, 5_000_000])
def test_two_unnamed_groups_are_not_taken_for_the_world(tmp_path, clock):
    result = irregular_job(tmp_path, [range(40)] * 4, clock=clock, groups=[(0, 1), (2, 3)])
    assert result.calls["collective_id"].null_count() == 160


@pytest.mark.parametrize("clock", [0, 5_000_000])
def test_a_group_with_a_slow_link_does_not_make_the_other_a_straggler(tmp_path, clock):
    for rank in range(4):
        builder = Builder(rank, 4, offset=rank * clock)
        for start in range(0, 12_000, 2000):
            builder.kernel(GEMM, start, start + 500)
            builder.kernel(ALL_REDUCE, start + 500, start + (1400 if rank >= 2 else 600))
        builder.write(tmp_path / f"{rank}.json")
    assert reasons(matching(tmp_path)) == {"groups": 24}


@pytest.mark.parametrize("numbered", [True, False])
def test_one_rank_without_collective_arguments(tmp_path, numbered):
    def args(rank, call):
        own = message("allreduce", 4096, ranks=4, **({"Seq": call} if numbered else {}))
        return {} if rank == 2 else own

    result = irregular_job(tmp_path, [range(40)] * 4, args=args)
    assert reasons(result) == {None: 160}
    assert set(result.calls["bytes"]) == {4096}


def test_a_call_is_not_named_after_the_barrier_that_an_early_rank_waits_in(tmp_path):
    barrier = "void c10d::symmetric_memory::barrier_kernel(unsigned int**, int)"
    for rank, arrival in enumerate([0, 900]):
        builder = Builder(rank, 2).range("comm:all_gather group=tp group_size=2 seq=0", -50, -10)
        builder.kernel(barrier, arrival, 910, launch=-40, stream=20)
        builder.kernel(ALL_GATHER, 910, 1000, launch=-30).write(tmp_path / f"{rank}.json")
    calls = matching(tmp_path).calls
    assert calls.select("role", "peer_wait_ns", "last_rank").rows() == [
        ("transfer", 900_000, 1),
        ("transfer", 0, 1),
    ]


def pipeline(folder, name_of):
    """Three stages pass four microbatches on. A transfer takes 20 µs, and a stage 300 to 500."""
    builders = [Builder(rank, 3).range("step", -1000, 9000) for rank in range(3)]
    for batch in range(4):
        for stage, sent in enumerate([1000 * batch + 300, 1000 * batch + 820]):
            ends = ((stage, stage + 1, "send", sent), (stage + 1, stage, "recv", sent - 250))
            for rank, peer, kind, start in ends:
                launch = -900 + 100 * batch + 10 * stage
                builders[rank].range(name_of(kind, peer), launch - 1, launch + 1)
                builders[rank].kernel(SEND_RECV, start, sent + 20, launch=launch)
    for rank, builder in enumerate(builders):
        builder.write(folder / f"{rank}.json")
    return matching(folder).calls


@pytest.mark.parametrize(
    "name_of",
    [
        lambda kind, peer: f"comm:{kind} peer={peer}",
        lambda kind, peer: f"comm:send_recv peer={peer}",
        lambda kind, peer: "comm:send_recv",
    ],
    ids=["peers", "batched", "no peers"],
)
def test_sends_meet_their_receives(tmp_path, name_of):
    calls = pipeline(tmp_path, name_of).sort("collective_id", "rank")
    assert calls.select(
        "collective_id", "rank", "partner", "peer_wait_ns", "transfer_ns"
    ).rows() == [
        (2 * batch + stage, stage + side, stage + 1 - side, 250_000 * side, 20_000)
        for batch in range(4)
        for stage in range(2)
        for side in range(2)
    ]


def test_a_gloo_receive_that_ops_cut_into_pieces_is_one_call(tmp_path):
    sender, receiver = (Builder(rank, 2, backend="gloo").step(0, 0, 2000) for rank in range(2))
    sender.op("aten::mm", 0, 900).range("gloo:send", 900, 1000).write(tmp_path / "0.json")
    receiver.range("gloo:recv", 100, 1000).op("aten::mm", 200, 300).op("aten::mm", 400, 500)
    receiver.write(tmp_path / "1.json")
    calls = matching(tmp_path).calls
    assert calls.select("collective", "collective_id", "comm_ns", "peer_wait_ns").rows() == [
        ("send", 0, 100_000, 0),
        ("recv", 0, 600_000, 500_000),
    ]


@pytest.mark.parametrize(("slow_us", "expected"), [(300, [[2, 3]]), (110, [])])
def test_a_group_that_moves_the_same_message_slowly_has_a_slow_link(tmp_path, slow_us, expected):
    for rank in range(4):
        builder, time = Builder(rank, 4), slow_us if rank >= 2 else 100
        for call in range(4):
            start = 1000 * call
            group = {"Process Group Name": str(1 + rank // 2), "Seq": call}
            args = message("allreduce", 4_000_000, **group)
            builder.kernel(GEMM, start, start + 400)
            builder.kernel(ALL_REDUCE, start + 400, start + 400 + time, args=args)
        builder.write(tmp_path / f"{rank}.json")
    findings = overlaptrace.explain(tmp_path).findings
    assert [each.ranks for each in findings if each.code == "slow_link"] == expected
    assert "straggler" not in {each.code for each in findings}
