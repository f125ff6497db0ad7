"""The simulator against times worked out by hand, and its traces against overlaptrace's reader."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

import overlaptrace
from tests.simulator import (
    DDP,
    FSDP,
    Machine,
    Pipeline,
    Serving,
    TensorParallel,
    Wait,
    run_programs,
    simulate,
)

pytestmark = pytest.mark.slow

EXACT = Machine(
    ranks=2,
    jitter=0,
    link_gb_s=1,
    link_latency_us=10,
    call_us=10,
    launch_latency_us=4,
    kernel_gap_us=1,
    event_latency_us=2,
    wake_latency_us=5,
)
# Leaves only the kernels and the transfers.
IDEAL = {
    "jitter": 0,
    "host_speed": 1e9,
    "link_latency_us": 0,
    "launch_latency_us": 0,
    "kernel_gap_us": 0,
    "event_latency_us": 0,
    "wake_latency_us": 0,
}
FORWARD_US, BACKWARD_US = 1680, 3330
JOBS = {
    "ddp": DDP(),
    "fsdp": FSDP(),
    "fsdp without prefetch": FSDP(prefetch=False),
    "tp": TensorParallel(),
    "pipeline": Pipeline(micro_batches=5),
    "batched pipelines": Pipeline(stages=2, micro_batches=3, batched=True),
    "serving": Serving(),
}


def times(run, rank=0):
    return [(row.start / 1000, row.done.time / 1000) for row in run.rows(rank)]


def overlapped(host):
    """Rank 1 is 100 us late. An all-reduce of the first kernel's result runs beside the second."""
    side = host.new_stream()
    with host.step("ProfilerStep#0"):
        host.work(100 * host.rank)
        host.launch("first", 200)
        result = host.record()
        with host.on_stream(side):
            host.wait(result)
            host.collective("all_reduce", host.world, 300_000)
            reduced = host.record()
        host.launch("second", 50)
        host.wait(reduced)
        host.launch("third", 20)
        host.synchronize()


def test_a_collective_waits_for_its_input_and_for_the_late_rank():
    run = run_programs(EXACT, overlapped)
    # The transfer starts at 316, and takes 10 + 300,000 * (2 * 1/2) / 1,000 = 310.
    assert times(run) == [(14, 214), (216, 626), (215, 265), (628, 648)]
    assert times(run, 1) == [(114, 314), (316, 626), (315, 365), (628, 648)]
    assert run.step_ns == 653_000
    assert run.waits[:2] == [
        Wait(0, 13, 4, 7, 1, implied=False, delay_ns=214_000 - 30_000),
        Wait(0, 7, 8, 13, 4, implied=False, delay_ns=626_000 - 266_000),
    ]


@pytest.mark.parametrize(
    ("change", "second", "step_us"),
    [
        ({"queues": "one"}, (216, 266), 653),
        ({"queues": "serial"}, (626, 676), 702),
        ({"queues": "one", "overlap_slowdown": 2}, (216, 316), 653),
        ({"link_gb_s": 2}, (215, 265), 503),
        ({"slow_gpu": {0: 2}}, (415, 515), (773 + 753) / 2),
        ({"host_speed": 2}, (210, 260), 598),
    ],
)
def test_changes_to_the_machine(change, second, step_us):
    run = run_programs(replace(EXACT, **change), overlapped)
    assert (times(run)[2], run.step_ns) == (second, 1000 * step_us)


@pytest.mark.parametrize(
    ("block", "start"),
    [
        (lambda host, event: None, 55),
        (lambda host, event: host.synchronize_event(event), 114 + 5 + 14),
        (lambda host, event: host.synchronize_stream(), 315 + 5 + 14),
        (lambda host, event: host.copy("DtoH", 20_000, blocking=True), 319 + 5 + 14),
    ],
)
def test_calls_that_block_the_host(block, start):
    def program(host):
        host.launch("a", 100)
        event = host.record()
        host.launch("b", 200)
        host.work(18)
        block(host, event)
        with host.on_stream(host.new_stream()):
            host.launch("c", 1)

    assert times(run_programs(EXACT, program))[-1][0] == start


def test_a_full_queue_blocks_a_launch():
    def program(host):
        for _ in range(3):
            host.launch("a", 100)

    third = run_programs(replace(EXACT, queue_depth=2), program).rows(0)[2]
    assert (third.call.start, third.call.end) == (20_000, 129_000)


def test_a_wait_is_followed_through_an_idle_stream_and_a_second_one_is_implied():
    def program(host):
        host.launch("a", 100)
        event = host.record()
        with host.on_stream(20):
            host.wait(event)
            passed_on = host.record()
        with host.on_stream(30):
            for awaited in (passed_on, event):
                host.wait(awaited)
                host.launch("b", 1)

    run = run_programs(replace(EXACT, ranks=1), program)
    assert [(wait.stream, wait.on_stream, wait.implied) for wait in run.waits] == [
        (30, 7, False),
        (30, 7, True),
    ]
    assert times(run)[1] == (116, 117)


def test_neighbours_that_both_send_first_deadlock():
    def program(host):
        peer = [(1 - host.rank, 8)]
        host.send_recv(host.world, sends=peer)
        host.send_recv(host.world, receives=peer)

    with pytest.raises(RuntimeError, match="deadlock"):
        run_programs(EXACT, program)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("stages", "batches"), [(2, 1), (4, 2), (4, 8)])
def test_1f1b_has_the_textbook_bubble(stages, batches, batched):
    job = Pipeline(
        **IDEAL,
        ranks=stages,
        micro_batches=batches,
        batched=batched,
        layers=1,
        activation_mb=0,
        compute_scale=1000,
    )
    expected_us = (batches + stages - 1) * 1000 * (FORWARD_US + BACKWARD_US)
    assert simulate(job).rank_step_ns[0] == pytest.approx(1000 * expected_us, rel=1e-3)


def test_ddp_with_one_bucket_exposes_all_of_it():
    job = DDP(**IDEAL, layers=2, bucket_mb=1000, link_gb_s=10)
    all_reduce_ns = 2 * 48 * 2**20 * 1.5 / 10
    gain = simulate(job).step_ns - simulate(replace(job, link_gb_s=20)).step_ns
    assert gain == pytest.approx(all_reduce_ns / 2, abs=2)


def test_prefetch_hides_all_but_the_first_gather_of_each_pass():
    job = FSDP(**IDEAL, layers=5, link_gb_s=50)
    gather_ns, copy_in_ns = 48 * 2**20 * 0.75 / 50, 1000 * (3 + 0.8 * 48 / 4)
    gain = simulate(replace(job, prefetch=False)).step_ns - simulate(job).step_ns
    # The backward pass's first gather is issued early enough to run beside the last layer.
    # Without prefetch, the other four also queue behind a reduce-scatter as long as a gather.
    queued_ns = 4 * (gather_ns - copy_in_ns)
    assert gain == pytest.approx(9 * (gather_ns + copy_in_ns) + queued_ns, abs=20)


def test_a_synchronisation_exposes_the_host_work_after_it():
    job = DDP(**IDEAL, layers=3, sync_after_layer=1, log_ms=2 * IDEAL["host_speed"])
    gain = simulate(job).step_ns - simulate(replace(job, sync_removed=True)).step_ns
    assert gain == pytest.approx(2e6, abs=20)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "tp", "serving"])
def test_one_slow_loader_delays_every_rank(name):
    job = replace(JOBS[name], jitter=0, layers=2, warmup_steps=2)
    slow, healthy = simulate(replace(job, slow_loader={1: 7})), simulate(job)
    assert slow.rank_step_ns == pytest.approx([healthy.step_ns + 7e6] * 4, rel=0.01)


@pytest.mark.parametrize("waits", ["recorded", "stream", "none"])
@pytest.mark.parametrize("name", JOBS)
def test_overlaptrace_reads_what_ran_without_a_warning(tmp_path, name, waits):
    run = simulate(replace(JOBS[name], layers=2, steps=2))
    trace = overlaptrace.load(run.write(tmp_path, waits=waits))
    assert not overlaptrace.analyze(tmp_path).warnings
    rows = trace.intervals.filter(rank=3).sort("correlation", "start_ns")
    assert (rows["end_ns"] - rows["start_ns"]).to_list() == [
        row.done.time - row.start for row in run.rows(3)
    ]
    assert (rows["kind"] == "comm").to_list() == [bool(row.transfers) for row in run.rows(3)]
    assert trace.waits.is_empty() == (waits == "none" or name == "serving")
    assert trace.waits["on_stream"].is_not_null().any() == (waits == "recorded" and bool(run.waits))


def test_a_seed_fixes_the_traces_and_some_ranks_can_be_written(tmp_path):
    def written(seed, name):
        folder = simulate(DDP(layers=1, seed=seed)).write(tmp_path / name, ranks=[2], compress=True)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert written(1, "a") == written(1, "b") != written(2, "c")
    assert list(written(1, "a")) == ["rank2.pt.trace.json.gz"]


def test_the_simulator_shares_no_code_with_what_it_judges():
    for path in set(Path(__file__).parent.rglob("*.py")) - {Path(__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "overlaptrace" not in ast.unparse(node), path
