"""Hosts that block. Their recorded times hold the old waiting, which a change must shorten."""

import pytest

import overlaptrace
from overlaptrace.analysis.graph.derivation import edges_of
from overlaptrace.analysis.graph.edges import Kind
from tests.graph.programs import gain, graph_of, kernel, ms
from tests.traces import Builder

BLOCKING_CALLS = {
    "device": lambda host: host.synchronize(),
    "stream": lambda host: host.synchronize_stream(),
    "event": lambda host: host.synchronize_event(host.record()),
    "copy": lambda host: host.copy("DtoH", 4, blocking=True),
}


def blocked_by(call, host_first_ms=0):
    def step(host, _):
        kernel(host, "first", 6)
        host.work(1000 * host_first_ms)
        with host.range("log"):
            BLOCKING_CALLS[call](host)
        host.work(3000)
        kernel(host, "second", 5)

    return step


@pytest.mark.parametrize("waits", ["recorded", "none"])
@pytest.mark.parametrize("call", BLOCKING_CALLS)
def test_a_blocked_host_goes_on_when_the_work_ends(traced, call, waits):
    graph = traced(blocked_by(call), ranks=1, waits=waits)
    assert graph.replayed.step_ns == ms(14)
    assert gain(graph, scale="first=0.5") == ms(3)
    assert gain(graph, host="3x") == ms(2)
    assert gain(graph, remove_sync="log") == ms(3)


@pytest.mark.parametrize("call", BLOCKING_CALLS)
def test_a_call_that_did_not_block_may_after_a_change(traced, call):
    """The host comes 2 ms after the kernel's end. Doubled, the kernel holds it for 4."""
    assert gain(traced(blocked_by(call, 8), ranks=1), scale="first=2") == ms(-4)


def test_a_host_that_runs_ahead_gains_nothing(traced):
    def step(host, _):
        kernel(host, "first", 6)
        host.work(3000)
        kernel(host, "second", 5)

    graph = traced(step, ranks=1)
    assert gain(graph, host="2x") == ms(0)
    assert gain(graph, scale="first=0") == ms(3)


def test_a_full_launch_queue_holds_the_host(traced):
    def step(host, _):
        for _ in range(2000):
            host.launch("small", 50)

    graph = traced(step, ranks=1, steps=1)
    assert gain(graph, scale="small=0.25") == ms(75, within=1)


def test_polling_is_not_host_work(tmp_path):
    """The host spins until `count` has run, which leaves no call."""
    trace = Builder()
    for number in range(3):
        at = 10_000 * number
        trace.step(number, at, at + 10_000)
        trace.kernel("first", at + 10, at + 6000, launch=at + 5)
        trace.kernel("count", at + 6000, at + 6020, launch=at + 20)
        trace.kernel("second", at + 6050, at + 7000, launch=at + 6045)
    assert gain(graph_of(trace.write(tmp_path / "t.json")), scale="first=0.5") == ms(3)


def test_a_long_gap_before_a_prompt_kernel_is_host_work(tmp_path):
    trace = Builder()
    for number in range(3):
        at = 10_000 * number
        trace.step(number, at, at + 10_000)
        trace.kernel("first", at + 10, at + 1000, launch=at + 5)
        trace.kernel("second", at + 6050, at + 7000, launch=at + 6045)
    assert gain(graph_of(trace.write(tmp_path / "t.json")), scale="first=0.5") == 0


def test_blocking_that_nothing_accounts_for_is_unexplained(tmp_path):
    """As the host's own time it replays exactly, so the step's error cannot show it."""
    trace = Builder().step(0, 0, 10_000).kernel("only", 10, 1000, launch=5)
    trace.event("cuda_runtime", "cudaDeviceSynchronize", 20, 9000, args={"correlation": 9})
    graph = graph_of(trace.write(tmp_path / "t.json"))
    assert graph.fit.step_error_pct == pytest.approx(0, abs=0.01)
    assert graph.fit.unexplained_pct == pytest.approx(80)
    with pytest.raises(overlaptrace.InputError, match="80 % of the step"):
        overlaptrace.predict(graph)


def gloo_job(folder, wait_call, overrun_us=0):
    """Rank 1 loads for 100 ms. Then 10 ms of compute, an all-reduce of 5 and 10 more of compute."""
    for rank in (0, 1):
        trace = Builder(rank, 2, backend="gloo")
        for number in range(3):
            at = 126_000 * number
            begins, done = at + 100_000 * rank, at + 115_400
            trace.step(number, at, at + 126_000).range("load", at, begins + 10)
            trace.op("aten::mm", begins + 100, begins + 10_100)
            trace.op("c10d::allreduce_", begins + 10_200, begins + 10_300)
            closes = done + overrun_us * (rank == 0)
            trace.range("gloo:all_reduce", begins + 10_400, closes, thread=60)
            if wait_call:
                trace.op("_c10d_functional::wait_tensor", begins + 10_500, done + 50)
            trace.op("aten::add", done + 100, done + 10_100)
        trace.write(folder / f"rank{rank}.json")
    return graph_of(folder)


@pytest.mark.parametrize("wait_call", [False, True])
def test_a_host_waits_for_gloo(tmp_path, wait_call):
    graph = gloo_job(tmp_path, wait_call)
    assert (graph.replayed.step_ns, graph.fit.unexplained_pct) == (ms(126), 0)
    assert gain(graph, fix_straggler=1) == ms(100)
    assert gain(graph, scale="all_reduce=0.2") == ms(4)
    assert (edges_of(graph.graph).kind == Kind.ARRIVAL).any()


@pytest.mark.parametrize("wait_call", [False, True])
def test_a_gloo_worker_may_close_its_range_after_the_host_has_gone_on(tmp_path, wait_call):
    """On a busy machine the woken host takes the worker's core."""
    assert gain(gloo_job(tmp_path, wait_call, overrun_us=3000), fix_straggler=1) == ms(100)


def spinning(folder, lags_us, work_us=(6000,) * 4, last="first"):
    """The host launches two kernels, and the next one so long after they have ended."""
    trace, at = Builder(), 0
    for number, (lag, work) in enumerate(zip(lags_us, work_us, strict=True)):
        trace.kernel(last, at + 10, at + work, launch=at + 5)
        trace.kernel("aside", at + 25, at + 40, launch=at + 20, stream=9)
        goes_on = at + work + lag
        trace.kernel("second", goes_on + 5, goes_on + 1000, launch=goes_on)
        trace.step(number, at, goes_on + 10)
        trace.event(
            "cuda_runtime",
            "cudaDeviceSynchronize",
            goes_on + 6,
            goes_on + 1005,
            args={"correlation": 900 + number},
        )
        at = goes_on + 1010
    return graph_of(trace.write(folder / "t.json"))


class TestBlockingWithNoCall:
    def test_a_host_that_goes_on_whenever_its_stream_runs_dry_was_waiting(self, tmp_path):
        assert gain(spinning(tmp_path, [20] * 4), scale="first=0.5") == ms(3)

    def test_so_was_one_that_goes_on_at_a_steady_distance(self, tmp_path):
        graph = spinning(tmp_path, [2000, 2010, 1990, 2000], [5700, 6300, 5900, 6100])
        assert gain(graph, scale="first=0.5") == ms(3)

    def test_a_host_that_keeps_its_own_pace_was_working(self, tmp_path):
        graph = spinning(tmp_path, [2300, 1700, 2100, 1900], [5700, 6300, 5900, 6100])
        assert (gain(graph, scale="first=0.5"), graph.fit.unexplained_pct) == (0, 0)

    def test_a_single_time_is_unexplained(self, tmp_path):
        graph = spinning(tmp_path, [20], [6000])
        assert graph.fit.unexplained_pct == pytest.approx(85, abs=1)
        with pytest.raises(overlaptrace.InputError, match="the host stayed blocked"):
            overlaptrace.predict(graph)
