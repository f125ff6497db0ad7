"""CPU streams, the link's arithmetic and the workload helper, in one process."""

import contextvars
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

import nvtx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reference_workloads.runtime import (
    MissingWaitError,
    Occupancy,
    Runtime,
    Workload,
    label,
    random_delays,
    setting,
)
from reference_workloads.runtime.delays import delays_for
from reference_workloads.runtime.link import Lane, Link

CPU = torch.device("cpu")


@pytest.fixture
def runtime():
    with Runtime(CPU) as runtime:
        yield runtime


def test_the_host_runs_ahead_and_a_stream_keeps_its_order(runtime):
    gate, seen = threading.Event(), []
    runtime.main.compute("block", gate.wait, 60)
    for number in range(5):
        runtime.main.compute("note", seen.append, number)
    assert seen == []
    gate.set()
    runtime.join()
    assert seen == [0, 1, 2, 3, 4]


def test_a_wait_covers_only_what_was_enqueued_when_the_event_was_recorded(runtime):
    side, gate = runtime.stream("side"), threading.Event()
    pair = runtime.main.compute("make", lambda: (2, 3))
    event = runtime.main.record()
    blocked = runtime.main.compute("block", gate.wait, 60)
    side.wait(event)
    assert side.compute("sum", sum, [pair.part(0), pair.part(1)]).result() == 5
    gate.set()
    assert blocked.result()


def test_a_wait_holds_up_everything_behind_it(runtime):
    side, gate, seen = runtime.stream("side"), threading.Event(), []
    side.compute("block", gate.wait, 60)
    side.compute("note", seen.append, "awaited")
    runtime.main.wait_stream(side)
    runtime.main.compute("note", seen.append, "unrelated")
    threading.Timer(0.05, gate.set).start()
    runtime.join()
    assert seen == ["awaited", "unrelated"]


def test_a_handle_does_not_stand_in_for_a_wait():
    gate = threading.Event()
    with pytest.raises(MissingWaitError, match="compute:block on stream 'side'"):  # noqa: SIM117
        with Runtime(CPU) as runtime:
            runtime.main.compute("use", str, runtime.stream("side").compute("block", gate.wait, 60))
    gate.set()


def test_an_error_stops_all_streams_and_reaches_the_host():
    gate, seen = threading.Event(), []

    def run():
        with Runtime(CPU) as runtime:
            side = runtime.stream("failing")
            side.compute("block", gate.wait, 60)
            side.compute("divide", divmod, 1, 0)
            runtime.main.wait_stream(side)
            late = runtime.main.compute("note", seen.append, "ran")
            gate.set()
            late.result()

    with pytest.raises(ZeroDivisionError) as caught:
        run()
    assert caught.value.__notes__ == ["raised by compute:divide on stream 'failing'"]
    assert seen == []


def test_a_task_runs_in_the_modes_in_which_it_was_enqueued(runtime):
    variable = contextvars.ContextVar("variable", default="unset")

    def modes():
        product = torch.ones(1, 1) @ torch.ones(1, 1)
        return torch.is_grad_enabled(), product.is_inference(), product.dtype, variable.get()

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        token = variable.set("set")
        first = runtime.main.compute("modes", modes)
        variable.reset(token)
    with torch.inference_mode():
        second = runtime.main.compute("modes", modes)
    third = runtime.main.compute("modes", modes)
    assert first.result() == (False, False, torch.bfloat16, "set")
    assert second.result() == (False, True, torch.float32, "unset")
    assert third.result() == (True, False, torch.float32, "unset")


def test_finished_tasks_let_go_of_their_inputs(runtime):
    tensor = torch.ones(3)
    reference = weakref.ref(tensor)
    runtime.main.compute("size", len, tensor)
    del tensor
    assert runtime.main.compute("look", reference).result() is None


def test_under_nsight_a_resource_is_held_round_the_nvtx_range(runtime, monkeypatch):
    seen = []
    for module, push, pop in [
        (nvtx, "push_range", "pop_range"),
        (torch.cuda.nvtx, "range_push", "range_pop"),
    ]:
        monkeypatch.setattr(module, push, lambda name: seen.append(name.split()[0]))
        monkeypatch.setattr(module, pop, lambda: seen.append("end"))

    @contextmanager
    def hold():
        seen.append("acquire")
        yield
        seen.append("release")

    with label("ignored while no profiler is on"):
        monkeypatch.setenv("OVERLAPTRACE_PROFILER", "nsight")
    # Not result(), whose own range would open at any moment among these.
    runtime.main.compute("gemm", seen.append, "run", occupancy=Occupancy(hold)).wait()
    assert seen == ["stream:launch", "end", "acquire", "compute:gemm", "run", "end", "release"]


def test_misuse_is_refused(runtime):
    with pytest.raises(ValueError, match="already a stream named 'compute'"):
        runtime.stream("compute")
    with pytest.raises(ValueError, match="one word"):
        runtime.stream("two words")
    with pytest.raises(ValueError, match="each of the 1 ranks once"):
        runtime.communicator(runtime.main, [[0, 1]])
    with pytest.raises(ValueError, match="above 0"):
        Link(0)
    with Runtime(CPU) as ended:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        ended.main.compute("late", print)


def test_delays_follow_the_seed_the_rank_and_the_stream():
    def draw(seed, rank, stream):
        with random_delays(seed, longest=1):
            return tuple(islice(delays_for(rank, stream), 50))

    assert draw(1, 0, "a") == draw(1, 0, "a")
    assert len({draw(1, 0, "a"), draw(2, 0, "a"), draw(1, 1, "a"), draw(1, 0, "b")}) == 4
    assert set(draw(None, 0, "a")) == {0}


def test_flows_share_a_lane():
    lane = Lane(rate=100)
    long = lane.add(300, start=10)
    assert lane.seconds_left(long, now=10) == 3
    short = lane.add(50, start=11)
    # Each now gets 50 a second: the short one ends at 12, which leaves 150 of the long one.
    assert lane.seconds_left(short, now=11) == 1
    assert lane.seconds_left(long, now=12) == 1.5
    assert lane.seconds_left(short, now=13) == 0
    # Time that the long one has had cannot go to a latecomer as well.
    assert lane.seconds_left(lane.add(50, start=12), now=13) == 1


def test_a_transfer_is_held_until_its_longer_direction_has_crossed_the_link(monkeypatch):
    pauses = []
    clock = SimpleNamespace(monotonic=lambda: 11 + sum(pauses), sleep=pauses.append)
    monkeypatch.setattr("reference_workloads.runtime.link.time", clock)
    with Link(100).carry(sent=100, received=400, start=10):
        assert pauses == []
    assert pauses == [3]  # Of 4 s, one has gone by.


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 1000)), min_size=1, max_size=8))
def test_a_lane_drains_when_a_single_queue_would(arrivals):
    lane, flows, queue_ends = Lane(rate=100), [], 0
    for start, size in sorted(arrivals):
        flows.append(lane.add(size, start))
        queue_ends = max(queue_ends, start) + size / 100
    assert start + max(lane.seconds_left(f, start) for f in flows) == pytest.approx(queue_ends)


@dataclass(frozen=True)
class Sizes:
    rows: int = setting(2, "how many rows", cuda=64)
    scale: float = setting(0.5, "a factor")


def refuse_odd_rows(variant, settings, ranks, device):
    if settings.rows % 2:
        raise ValueError("rows must be even")


TOY = Workload(
    summary="A toy",
    variants={"baseline": "the only one"},
    settings=Sizes,
    make_step=lambda _, s, runtime: lambda: runtime.main.compute("mul", lambda: s.rows * s.scale),
    validate=refuse_odd_rows,
    link_rate=1e6,
)


def test_a_workload_describes_itself_and_finishes_each_step():
    assert TOY.defaults("cpu") == {"rows": 2, "scale": 0.5}
    assert TOY.defaults("cuda") == {"rows": 64, "scale": 0.5}
    assert TOY.setting_help == {"rows": "how many rows", "scale": "a factor"}
    with TOY.build("baseline", {"scale": 3}, CPU, None) as step:
        assert step().value == 6


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("other", {}, "unknown variant 'other'; use one of baseline"),
        ("baseline", {"row": 2}, "unknown setting 'row'; use one of rows, scale"),
        ("baseline", {"rows": True}, "rows must be of type int"),
        ("baseline", {"rows": 3}, "rows must be even"),
    ],
)
def test_a_workload_refuses_bad_settings(variant, settings, message):
    with pytest.raises(ValueError, match=message):
        TOY.check(variant, settings, 2, "cpu")
