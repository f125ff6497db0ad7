"""The costs that a replay adds to the recorded times, each against a figure worked out by hand."""

from dataclasses import replace

import msgspec
import pytest

import overlaptrace
from overlaptrace import InputError
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.api import load_simulation
from overlaptrace.model.results import Emulation, Overhead
from tests.graph.programs import IN_PROCESS, MB, gain, graph_of, ms, reducing, run_steps
from tests.simulator import DDP, FSDP, simulate
from tests.traces import ALL_REDUCE, Builder

pytestmark = pytest.mark.slow


def loaded(path):
    return load_simulation(path, settings=IN_PROCESS)


def half_covered(host, world):
    """Four layers of 4 ms. An all-reduce of 12 ms covers two, if they take 1.5 times as long."""
    reduced = world.collective("all_reduce", 12 * MB, async_op=True)
    for _ in range(4):
        for name in "abcdefgh":
            host.launch(name, 500)
    host.wait(reduced)


class TestSlowdown:
    @pytest.mark.parametrize("factor", [1.0, 1.5])
    def test_it_is_measured_across_layers(self, folder_of, factor):
        """Hiding 12 ms costs 12 * (1 - 1 / factor). A link 4 times as fast saves 3/4 of that."""
        graph = loaded(folder_of(half_covered, overlap_slowdown=factor))
        result = overlaptrace.predict(graph, link="4x")
        assert graph.slowdown.factor == pytest.approx(factor, abs=0.05)
        assert result.gain_ns == ms(9 * (1 - 1 / factor), within=0.3)
        assert "as measured on like kernels" in " ".join(result.assumptions)

    def test_where_nothing_shows_it_a_default_is_assumed_and_named(self, folder_of):
        """`beside` took 3 ms under the all-reduce. With no transfer left, it takes 3 / 1.19."""
        result = overlaptrace.predict(loaded(folder_of(reducing)), scale="all_reduce=0")
        assert result.gain_ns == ms(8 - 3 / 1.19, within=0.05)
        assert result.gain_range_ns[0] < 5e6 < 5.8e6 < result.gain_range_ns[1]
        assert "1.19 times as long beside communication" in result.assumptions[0]
        assert "which is assumed" in result.assumptions[0]

    def test_a_slow_gpu_is_not_taken_for_a_slowdown(self, tmp_path):
        """It comes last, so less of its work is covered than of its peer's."""
        run = run_steps(half_covered, slow_gpu={1: 1.4})
        assert loaded(run.write(tmp_path)).slowdown.factor == pytest.approx(1, abs=0.02)


def two_streams(host, world):
    """14 ms: a gather of 6 and a reduction of 8 on two streams, which share a communicator."""
    for stream, kind, size in ((13, "all_gather", 12), (17, "reduce_scatter", 16)):
        with host.on_stream(stream):
            world.collective(kind, size * MB)


class TestCommunicator:
    @pytest.mark.parametrize("waits", ["recorded", "stream", "none"])
    def test_its_calls_run_in_turn_on_any_stream(self, traced, waits):
        def apart(host, world):
            """The reduction comes 1 ms after the gather has ended, so no start is late."""
            with host.on_stream(13):
                world.collective("all_gather", 4 * MB)
            host.work(3000)
            with host.on_stream(17):
                world.collective("reduce_scatter", 8 * MB)

        result = overlaptrace.predict(traced(apart, waits=waits), scale="all_gather=3")
        assert (result.base_step_ns, result.predicted_step_ns) == (ms(7), ms(6 + 4))
        assert result.gain_range_ns[1] < -2.7e6

    def test_queueing_behind_it_is_no_shortage_of_sms(self, traced):
        causes = traced(two_streams).graph.start_causes["kind"]
        assert ("communicator" in causes, "sms" in causes) == (True, False)

    def test_fsdp_on_a_slow_link_is_not_told_of_one_hardware_queue(self, tmp_path):
        run = simulate(FSDP(ranks=2, layers=3, steps=2, link_gb_s=5))
        findings = overlaptrace.explain(run.write(tmp_path), settings=IN_PROCESS).findings
        assert "one_hardware_queue" not in [each.code for each in findings]

    def test_a_group_whose_calls_overlap_has_several(self, tmp_path):
        trace, group = (
            Builder().step(0, 0, 100),
            {"Collective name": "allreduce", "Process Group Name": "0"},
        )
        trace.kernel(ALL_REDUCE, 10, 4000, launch=5, stream=20, args=group)
        trace.kernel(ALL_REDUCE, 20, 3000, launch=15, stream=21, args=group)
        graph = graph_of(trace.write(tmp_path / "t.json"))
        assert (graph.graph.rows["group"][0], graph.replayed.step_ns) == ("0", ms(4))


def launching(host, _):
    """The GPU has 10 ms of work. The host takes 8 without a profiler, and 12 with one."""
    for _ in range(200):
        host.work(39)
        with host.op("aten::add"):
            host.launch("small", 49)


class TestProfiler:
    @pytest.fixture
    def graph(self, traced):
        return traced(launching, ranks=1, profiler_us=5)

    @staticmethod
    def as_record_left_it(graph, profiled_ms, unprofiled_ms):
        times = Overhead(profiled_step_ns=profiled_ms * MB, unprofiled_step_ns=unprofiled_ms * MB)
        source = msgspec.structs.replace(graph.graph.source, overhead=times)
        return Simulation(replace(graph.graph, source=source))

    def test_steps_that_took_far_longer_without_it_were_disturbed(self, graph):
        result = overlaptrace.predict(self.as_record_left_it(graph, 12, 50), host="2x")
        assert result.base_step_ns == ms(12)
        assert any("is not used" in each for each in result.assumptions)

    def test_the_gain_is_that_of_the_job_without_it(self, tmp_path):
        """With 4 ms on the device, the host's 8 are the step, of which a faster host saves 4."""
        graph = graph_of(
            run_steps(launching, ranks=1, profiler_us=5, kernel_time={"small": 0.4}).write(tmp_path)
        )
        result = overlaptrace.predict(graph, host="4x", unprofiled_step="8.05ms")
        assert (result.replayed_step_ns, result.base_step_ns) == (ms(12), 8_050_000)
        assert result.predicted_step_ns == result.base_step_ns - result.gain_ns == ms(4.15)
        assert gain(graph, host="4x") == ms(12 - 4.1)

    def test_a_job_that_only_the_profiler_makes_host_bound(self, graph):
        assert gain(graph, scale="small=0.9") == ms(0)
        assert gain(graph, scale="small=0.9", unprofiled_step=10_050_000) > 0.1e6
        assert overlaptrace.predict(graph, unprofiled_step="10.05ms").copied_host_pct < 50

    def test_unknown_it_widens_the_range_of_a_gain_that_depends_on_the_host(self, graph):
        result = overlaptrace.predict(graph, scale="small=0.5")
        assert result.base_step_ns == result.replayed_step_ns
        assert (result.gain_ns, result.gain_range_ns[1] > 1e6) == (ms(0), True)
        assert "Give --unprofiled-step" in result.assumptions[0]

    def test_a_gain_on_the_device_does_not(self, traced):
        result = overlaptrace.predict(traced(reducing), link="2x")
        assert "profiler" not in " ".join(result.assumptions)

    def test_it_takes_the_step_that_record_measured(self, graph):
        recorded = self.as_record_left_it(graph, 12, 11)
        assert overlaptrace.predict(recorded).base_step_ns == 11 * MB
        assert overlaptrace.predict(recorded, unprofiled_step="10.5 ms").base_step_ns == 10.5 * MB

    def test_but_not_if_record_timed_other_steps(self, graph):
        result = overlaptrace.predict(self.as_record_left_it(graph, 6, 4))
        assert result.base_step_ns == result.replayed_step_ns
        assert "cannot both be of these steps" in result.assumptions[0]

    def test_what_the_host_cannot_account_for_comes_off_all_parts(self, traced):
        result = overlaptrace.predict(traced(reducing), scale="*=0", unprofiled_step="18ms")
        assert (result.gain_ns, result.gain_range_ns[1]) == (ms(18), 18 * MB)
        assert sum(item.time_ns for item in result.critical_path) == ms(18)

    @pytest.mark.parametrize(("step_ms", "transfer_ms"), [(20, 8), (17, 8), (14, 8), (12.6, 7.2)])
    def test_but_an_emulated_transfer_keeps_the_links_time(self, traced, step_ms, transfer_ms):
        """8 ms of transfer and 12 of compute. Only once that is halved does the transfer give."""
        graph = traced(reducing).graph
        emulation = Emulation(world_size=2, rank=0, links=["file log"], link_digest="0")
        source = msgspec.structs.replace(graph.source, emulation=emulation)
        result = overlaptrace.predict(
            Simulation(replace(graph, source=source)),
            scale="all_reduce=2",
            unprofiled_step=f"{step_ms}ms",
        )
        assert result.gain_ns == ms(-transfer_ms)
        assert sum(item.time_ns for item in result.critical_path) == ms(step_ms)
        assert ("emulated transfers keep" in " ".join(result.assumptions)) == (step_ms < 20)

    @pytest.mark.parametrize("time", ["12us", "12s", "5ms"])
    def test_a_time_that_cannot_be_this_step_is_refused(self, graph, time):
        with pytest.raises(InputError, match="cannot be this job's step"):
            overlaptrace.predict(graph, unprofiled_step=time)


def test_the_step_is_the_one_that_the_gate_judges(tmp_path):
    """Steps of 100 ms with 10 between them, and one stall."""
    trace, start = Builder(), 0
    for number, length in enumerate([100_000, 100_000, 100_000, 900_000, 100_000, 100_000]):
        trace.step(number, start, start + length)
        trace.kernel("work", start + 10, start + length - 1000, launch=start + 5)
        trace.kernel(ALL_REDUCE, start + length - 1000, start + length, launch=start + 20)
        start += length + 10_000
    path = trace.write(tmp_path / "t.json")
    result = overlaptrace.predict(graph_of(path), scale="work=1.5")
    assert result.measured_step_ns == overlaptrace.analyze(path).summary.typical.step_ns == 110 * MB
    assert sum(item.time_ns for item in result.critical_path) == ms(110, within=2.1)


def test_ranks_that_take_turns_at_being_late_settle(tmp_path):
    """The early rank's wait covers its compute, which makes it the late one in the next round."""
    job = DDP(ranks=2, layers=3, statistics="blocking", link_latency_us=180, overlap_slowdown=1.4)
    job = replace(job, slowdown_mode="while_covered")
    run = simulate(job)
    true = run.step_ns - simulate(replace(job, statistics="deferred")).step_ns
    result = overlaptrace.predict(loaded(run.write(tmp_path)), hide="range:statistics")
    assert 0 < true <= result.gain_ns < 2 * true
