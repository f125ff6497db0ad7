"""The simulator's costs and the jobs' options, against times worked out by hand."""

from dataclasses import replace

import pytest

from tests.graph.trials import SIZE_TRIALS, TRIALS
from tests.simulator import (
    DDP,
    FSDP,
    Group,
    Machine,
    Pipeline,
    TensorParallel,
    ZeRO,
    run_programs,
    simulate,
)
from tests.simulator.links import collective_us, transfer_us
from tests.simulator.test_simulator import BACKWARD_US, EXACT, FORWARD_US, IDEAL, times

MB = 1 << 20
SHORT = IDEAL | {"ranks": 2, "layers": 1, "steps": 2, "warmup_steps": 0}


def gain_us(job, **change):
    return (simulate(job).steady_step_ns - simulate(replace(job, **change)).steady_step_ns) / 1000


def sizes_mb(job):
    """What the first rank's collectives take in, in one step."""
    rows = simulate(replace(job, steps=1)).rows(0)
    return [2 * row.args["In msg nelems"] / MB for row in rows if row.transfers]


@pytest.mark.parametrize(("name", "second"), [("0", (126, 236)), ("other", (24, 134))])
def test_a_communicator_runs_one_collective_at_a_time(name, second):
    def program(host):
        host.collective("all_reduce", host.world, 100_000)
        with host.on_stream(host.new_stream()):
            host.collective("all_reduce", Group(name, "", range(2)), 100_000)

    run = run_programs(EXACT, program)
    assert (times(run), run.waits) == ([(14, 124), second], [])


@pytest.mark.parametrize(("batched", "start"), [(True, 126), (False, 24)])
def test_unbatched_transfers_have_a_communicator_for_each_pair(batched, start):
    def program(host):
        if host.rank:
            host.send_recv(host.world, receives=[(0, 100_000)], batched=batched)
            return
        for peer in (1, 2):
            with host.on_stream(host.new_stream()):
                host.send_recv(host.world, sends=[(peer, 100_000)], batched=batched)

    assert times(run_programs(replace(EXACT, ranks=3), program))[1][0] == start


def test_the_profiler_costs_most_for_a_launch():
    def program(host):
        with host.step("ProfilerStep#0"), host.op("aten::mm"):
            host.record()
            host.launch("a", 1)

    # To calls of 3 and 10, the operator adds 2, the record 4, the launch 6 and the step's end 1.
    assert run_programs(replace(EXACT, profiler_us=2), program).steps(0) == [(1000, 27_000)]


def test_a_run_without_the_profiler_pays_nothing():
    job = DDP(**SHORT, profiler_us=100)
    assert simulate(job, profiled=False).step_ns == simulate(DDP(**SHORT)).step_ns
    assert simulate(job).step_ns > simulate(DDP(**SHORT)).step_ns


@pytest.mark.parametrize(
    ("name", "us", "late_us", "end"),
    [
        ("flash", 20, 0, 14 + 10 + 2 * 10),
        ("flash", 200, 0, 14 + 200 + 110 / 2),
        ("flash", 200, 50, 14 + 200 + 160 / 2),  # A kernel that waits for a peer holds its SMs too.
        ("gemm", 20, 0, 14 + 10 + 1.9 * 10),
        ("add", 20, 0, 14 + 10 + 2.7 * 10),
    ],
)
def test_a_kernel_is_slower_while_it_is_covered(name, us, late_us, end):
    def program(host):
        """On rank 0 the kernel starts at 14, and the all-reduce of 110 starts at 24."""
        host.work(late_us * host.rank)
        host.launch(name, us)
        with host.on_stream(host.new_stream()):
            host.collective("all_reduce", host.world, 100_000)

    machine = replace(EXACT, overlap_slowdown=2, slowdown_mode="while_covered")
    assert times(run_programs(machine, program))[0] == (14, pytest.approx(end, abs=0.003))


@pytest.mark.parametrize(
    ("kind", "ranks", "size", "us"),
    [
        ("all_gather", range(8), 0, 14 + 7 * 1.9),
        ("all_gather", range(64), 0, 14 + 56 * 1.9 + 7 * 4),
        ("all_reduce", range(64), 0, 14 + 14 * 1.25 + 6 * 8.5),  # A tree.
        ("all_reduce", range(8), 8e8, 14 + 14 * 1.9 + 14e5 / 300),  # A ring.
        ("all_gather", range(16), 16e8, 14 + 14 * 1.9 + 4 + 15e5 / 270),  # NVLink limits 8 NICs.
        ("all_gather", range(0, 16, 4), 4e8, 14 + 2 * 1.9 + 4 + 3e5 / 100),  # Two NICs.
    ],
)
def test_a_collective_across_nodes(kind, ranks, size, us):
    machine = Machine(latency_grows=True, link_gb_s=300, network_gbit_s=400)
    assert collective_us(machine, Group("1", "", ranks), kind, size) == pytest.approx(us)


def test_a_transfer_between_nodes_has_one_nic():
    machine, group = Machine(link_gb_s=200, network_gbit_s=400), Group("0", "", range(16))
    assert [transfer_us(machine, group, (7, peer), 1e6) for peer in (6, 8)] == [15 + 5, 15 + 20]


def test_a_ranks_kernels_share_its_speed_in_a_step():
    def program(host):
        for _ in range(2):
            with host.step(None):
                host.launch("a", 100)
                host.launch("b", 100)

    rows = run_programs(replace(EXACT, rank_jitter=0.1), program).rows(0)
    a, b, c, d = (row.duration for row in rows)
    assert a == b != c == d


@pytest.mark.parametrize("reshuffle", [False, True])
def test_balancing_keeps_the_total_work(reshuffle):
    job = DDP(ranks=2, uneven_work={1: 1.5}, reshuffle_work=reshuffle)
    heavy = {job.work_factors(step).index(1.5) for step in range(8)}
    assert heavy == ({0, 1} if reshuffle else {1})
    assert job.balanced() == DDP(ranks=2, compute_scale=1.25)
    assert Pipeline(heavy_stage={1: 2}).balanced() == Pipeline(compute_scale=1.25)


def test_the_heavy_rank_sets_the_step():
    job = DDP(**SHORT, bucket_mb=100, uneven_work={1: 1.5})
    gain = gain_us(job, uneven_work={}, compute_scale=1.25)
    assert gain == pytest.approx(0.25 * (FORWARD_US + BACKWARD_US), abs=0.1)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (DDP(**SHORT), [32, 16]),
        (DDP(**SHORT, accumulate=2), [32, 16, 32, 16]),
        (DDP(**SHORT, accumulate=2, no_sync=True), [32, 16]),
        (DDP(**SHORT, statistics="deferred", statistics_mb=1), [1, 1, 32, 16]),
        (ZeRO(**SHORT), [32, 16, 24]),
        (FSDP(**SHORT, accumulate=2, no_sync=True), [24, 24, 24, 24, 48]),
        (Pipeline(**SHORT, stages=1, micro_batches=2, bucket_mb=25), [32, 16]),
    ],
)
def test_what_a_step_sends(job, expected):
    assert sizes_mb(job) == expected


_ONE_BUCKET = DDP(**SHORT, bucket_mb=100, link_gb_s=48 * MB / 1e6)  # Its all-reduce takes 1 ms.


@pytest.mark.parametrize(
    ("fields", "change", "expected_us"),
    [
        ({}, {"gradient_collective": "reduce_scatter"}, 500),
        ({}, {"kernel_time": {"flash": 0.5}}, (250 + 600) / 2),
        ({"metrics_ms": 0.4}, {"metrics_late": True}, 400),
        ({"statistics": "blocking", "statistics_mb": 0.48}, {"statistics": "local"}, 20),
        ({"statistics": "blocking", "statistics_mb": 0.48}, {"statistics": "deferred"}, 20),
        ({"slow_loader": {0: 2e9}}, {"range_time": {"enumerate": 0.25}}, 1500),
    ],
)
def test_what_an_option_gains(fields, change, expected_us):
    assert gain_us(replace(_ONE_BUCKET, **fields), **change) == pytest.approx(expected_us, abs=0.1)


@pytest.mark.parametrize(
    ("kind", "gemms_us"),
    [("all_gather", (300, 420, 420, 120)), ("reduce_scatter", (120, 420, 420, 300))],
)
def test_a_chunked_collective_hides_behind_half_of_its_gemm(kind, gemms_us):
    """Each collective takes 200."""
    job = TensorParallel(**SHORT, sequence_parallel=True, link_gb_s=8 * MB / 2e5 / 4)
    hidden_us = sum(min(us / 2, 200) for us in gemms_us)
    assert gain_us(job, chunked=(kind,)) == pytest.approx(hidden_us, abs=0.1)


def test_each_trial_changes_its_job_and_a_setting_names_one_job():
    trials = [*TRIALS, *SIZE_TRIALS]
    jobs = {(trial.family, trial.setting): trial.traced for trial in trials}
    assert all(jobs[own.family, own.setting] == own.traced != own.changed for own in trials)
