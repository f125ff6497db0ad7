"""Traces that do not replay well enough are refused, and those just within the limits are not."""

import pytest

import overlaptrace
from overlaptrace import InputError
from tests.graph.programs import graph_of
from tests.traces import Builder


def with_a_hole(tmp_path, hole_us, step_us=10_000):
    """`second` is ready when `first` ends, and starts `hole_us` later."""
    trace = Builder().step(0, 0, 100).kernel("first", 5, 1000, launch=5)
    trace.kernel("second", 1000 + hole_us, step_us, launch=10)
    return graph_of(trace.write(tmp_path / "t.json"))


def test_a_gpu_trace_may_miss_by_2_percent(tmp_path):
    """The replay leaves 1 µs between the two."""
    fit = overlaptrace.predict(with_a_hole(tmp_path, 191)).fit
    assert fit.step_error_pct == pytest.approx(-1.9)
    with pytest.raises(InputError, match=r"2\.1 % apart \(the limit is 2 %\)"):
        overlaptrace.predict(with_a_hole(tmp_path, 210), link="2x")


def test_a_cpu_trace_may_miss_by_5_percent(tmp_path):
    def late_worker(late_ms):
        trace, started = Builder(backend="gloo").step(0, 0, 1_000_000), 1000 * late_ms
        trace.op("aten::mm", 0, 90).op("c10d::allreduce_", 100, 200)
        trace.range("gloo:all_reduce", 100 + started, 900_000, thread=60)
        trace.op("aten::add", 900_100, 1_000_000)
        return graph_of(trace.write(tmp_path / "t.json"))

    assert overlaptrace.predict(late_worker(45)).fit.step_error_pct == pytest.approx(-4.5)
    with pytest.raises(InputError, match=r"the limit is 5 %\).* on a quiet machine"):
        overlaptrace.predict(late_worker(55))


def test_stalls_are_refused_even_where_the_host_hides_them(tmp_path):
    def host_bound(hole_us):
        trace = Builder().step(0, 0, 10_000).kernel("first", 5, 1000, launch=5)
        trace.kernel("second", 1000 + hole_us, 1100 + hole_us, launch=10)
        return graph_of(trace.write(tmp_path / "t.json"))

    assert (
        "Stalls with no known cause are 14 %"
        in overlaptrace.predict(host_bound(1400)).assumptions[-1]
    )
    assert host_bound(1600).fit.step_error_pct == 0
    with pytest.raises(InputError, match=r"for 16 % of the step, .*the limit is 15 %"):
        overlaptrace.predict(host_bound(1600))


def test_it_says_how_to_record_the_waits(tmp_path):
    trace = Builder().step(0, 0, 100).kernel("first", 5, 1000, launch=5)
    trace.kernel("second", 5000, 9000, launch=10, stream=9)
    with pytest.raises(InputError, match="enable_cuda_sync_events=True"):
        overlaptrace.predict(graph_of(trace.write(tmp_path / "t.json")))


def test_it_says_when_the_host_was_not_recorded(tmp_path):
    trace = Builder().kernel("first", 0, 1000).kernel("second", 5000, 9000)
    with pytest.raises(InputError, match="no host calls"):
        overlaptrace.predict(graph_of(trace.write(tmp_path / "t.json")))
