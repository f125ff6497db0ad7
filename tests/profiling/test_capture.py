import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import overlaptrace
from overlaptrace.profiling.in_job.profilers.torch_profiler import TorchProfiler
from overlaptrace.profiling.in_job.recorder import Recorder
from tests.profiling import commands
from tests.profiling.commands import manifest, named, steps_in, trace_names, wait_until

MATRIX = torch.ones(4, 4)


def loop(folder, count, **options):
    """Step n does n products, so that a trace shows which steps it holds."""
    with overlaptrace.capture(folder, **options) as capture:
        for number in range(count):
            for _ in range(number):
                torch.mm(MATRIX, MATRIX)
            capture.step()
    assert not torch.autograd.profiler._is_profiler_enabled
    return folder / f"launch-0/rank-{os.environ.get('RANK', 0)}.json"


@pytest.mark.parametrize(("skip", "steps"), [(0, 1), (1, 2), (4, 3)])
def test_exactly_the_chosen_steps_are_captured(tmp_path, caplog, skip, steps):
    trace = loop(tmp_path, 12, skip=skip, steps=steps)
    assert steps_in(trace) == list(range(skip, skip + steps))
    assert len(named(trace, "aten::mm")) == sum(range(skip, skip + steps))
    assert not (tmp_path / "UNFINISHED").exists()
    assert caplog.text == ""


def test_overhead_compares_captured_steps_with_those_after(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(
        "overlaptrace.profiling.in_job.step_timer.time.perf_counter_ns", lambda: now[0]
    )
    with overlaptrace.capture(tmp_path, skip=3, steps=3) as capture:
        # Warm-up, the capture, a step that waits for its peers to save, and the rest.
        for nanoseconds in (900, 800, 700, 13, 12, 14, 5000, 10, 9, 11):
            now[0] += nanoseconds
            capture.step()
    assert manifest(tmp_path)["overhead"] == {
        "profiled_step_ns": 13,
        "unprofiled_step_ns": 10,
        "step_before_capture_ns": 800,
        "step_after_capture_ns": 10,
    }


def test_the_run_can_be_analysed_while_the_job_goes_on(tmp_path):
    with overlaptrace.capture(tmp_path, skip=0, steps=1) as capture:
        assert (tmp_path / "UNFINISHED").exists()
        torch.mm(MATRIX, MATRIX)
        capture.step()
        assert overlaptrace.analyze(tmp_path).summary.compute_ns > 0


@pytest.mark.parametrize(("count", "message"), [(0, "never called"), (5, "after 5 steps")])
def test_a_loop_that_is_too_short_says_so_and_leaves_no_run(tmp_path, caplog, count, message):
    loop(tmp_path, count)
    assert message in caplog.text
    assert list(tmp_path.iterdir()) == []


def test_ranks_share_a_folder_even_if_one_finishes_before_another_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        loop(tmp_path, 3, skip=1, steps=1, ranks=[2, 0])
    assert trace_names(tmp_path) == ["rank-0.json", "rank-2.json"]
    assert manifest(tmp_path)["profiled_ranks"] == [0, 2]


def test_a_rank_that_the_job_lacks_is_pointed_out(tmp_path, caplog):
    loop(tmp_path, 3, skip=1, ranks=[4])
    assert "Rank 4 was chosen, but the job has only 1 rank" in caplog.text


@pytest.mark.parametrize("rank", ["0", "1"])
def test_an_earlier_run_is_left_alone_and_the_job_goes_on(tmp_path, caplog, monkeypatch, rank):
    loop(tmp_path, 3, skip=1, steps=1)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setenv("RANK", rank)
    loop(tmp_path, 3, skip=1, steps=1)
    assert "never written over" in caplog.text
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files


@pytest.mark.parametrize("method", ["prepare", "start", "open_step", "save"])
def test_a_failing_profiler_does_not_reach_the_job(tmp_path, caplog, monkeypatch, method):
    real = getattr(TorchProfiler, method)

    def fail_once(*_):
        monkeypatch.setattr(TorchProfiler, method, real)
        raise RuntimeError("out of buffers")

    monkeypatch.setattr(TorchProfiler, method, fail_once)
    loop(tmp_path, 5, skip=2, steps=1)
    assert "out of buffers" in caplog.text
    assert list(tmp_path.iterdir()) == []
    assert steps_in(loop(tmp_path, 5, skip=2, steps=1)) == [2]


def test_the_jobs_own_error_passes_through(tmp_path):
    with pytest.raises(ZeroDivisionError), overlaptrace.capture(tmp_path, skip=0):
        divmod(1, 0)
    assert not torch.autograd.profiler._is_profiler_enabled


@pytest.mark.slow
@pytest.mark.parametrize("wait", [0, 2, 3, 4])
def test_the_scripts_own_profiler_always_wins(tmp_path, caplog, wait):
    schedule = torch.profiler.schedule(wait=wait, warmup=1, active=3, repeat=1)
    with (
        overlaptrace.capture(tmp_path, skip=3, steps=3) as capture,
        torch.profiler.profile(schedule=schedule) as profile,
    ):
        for _ in range(10):
            torch.mm(MATRIX, MATRIX)
            capture.step()
            profile.step()
    assert sum(event.name == "aten::mm" for event in profile.events()) == 3
    assert "already profiles itself" in caplog.text
    assert list(tmp_path.iterdir()) == []


def test_a_time_window_needs_no_steps_and_sees_every_thread(tmp_path, monkeypatch):
    real_start = TorchProfiler.start

    def start_and_serve(profiler):
        real_start(profiler)
        server.submit(torch.mm, MATRIX, MATRIX).result()

    monkeypatch.setattr(TorchProfiler, "start", start_and_serve)
    with ThreadPoolExecutor(1) as server:
        server.submit(int).result()  # The thread is older than the capture.
        with overlaptrace.capture(tmp_path, delay=0.01, duration=0.01):
            wait_until((tmp_path / "manifest.json").exists)
    assert named(tmp_path / "launch-0/rank-0.json", "aten::mm") == ["aten::mm"]


def test_a_time_window_holds_whole_steps_where_there_are_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(Recorder, "_grace_s", lambda recorder: commands.PATIENCE_S)

    def serve():
        torch.mm(MATRIX, MATRIX)
        capture.step()
        return (tmp_path / "manifest.json").exists()

    with overlaptrace.capture(tmp_path, delay=0.05, duration=0.1) as capture:
        wait_until(serve)
    trace = tmp_path / "launch-0/rank-0.json"
    assert len(steps_in(trace)) == len(named(trace, "aten::mm")) > 0
    assert manifest(tmp_path)["notes"] == []


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 0},
        {"skip": -1},
        {"skip": 1.5},
        {"ranks": []},
        {"ranks": 0},
        {"ranks": "0"},
        {"profiler": "nsys"},
        {"duration": 0},
        {"duration": 1, "skip": 1},
    ],
)
def test_unusable_arguments_are_refused(tmp_path, options):
    with pytest.raises(overlaptrace.InputError), overlaptrace.capture(tmp_path, **options):
        pass


def test_nsight_outside_nsys_says_how_to_start_the_job(tmp_path, caplog):
    loop(tmp_path, 3, skip=1, profiler="nsight")
    assert "nsys" in caplog.text
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_nsight_under_the_users_own_nsys_launch(tmp_path, nsys):
    script = (
        "import nvtx, overlaptrace, sys\n"
        "with overlaptrace.capture(sys.argv[1], profiler='nsight', skip=2, steps=2) as capture:\n"
        "    for step in range(6):\n"
        "        with nvtx.annotate(f'comm:send bytes={10**step}'):\n"
        "            pass\n"
        "        capture.step()\n"
    )
    launch = (nsys, "launch", f"--session-new=test-{os.getpid()}", "--trace=nvtx")
    with commands.started(*launch, sys.executable, "-c", script, tmp_path) as process:
        done = commands.finish(process)
    assert done.returncode == 0, done.stderr
    assert overlaptrace.analyze(tmp_path).summary.comm_bytes == 1100
