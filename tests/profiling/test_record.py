import json
import signal
import sys

import pytest

import overlaptrace
from tests.conftest import ROOT
from tests.profiling import commands
from tests.profiling.commands import (
    OVERLAPTRACE,
    finish,
    free_port,
    manifest,
    named,
    started,
    steps_in,
    torchrun,
    trace_names,
    wait_until,
)

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "tests/profiling/job.py"
JOB = ("--", sys.executable, SCRIPT)
SHORT = ("--skip", "2", "--steps", "3")


@pytest.mark.real_torch
def test_an_unmodified_script_keeps_its_streams_and_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif sys.argv[0].endswith('job.py'):\n    print('customised')\n"
    )
    run = tmp_path / "run"
    environment = {"PYTHONPATH": str(tmp_path), "SECRET": "s3cr3t-value"}
    options = (*SHORT, "--out", run)
    done = commands.overlaptrace("record", *options, *JOB, 12, "reads", stdin="in", env=environment)
    assert (done.returncode, done.stdout) == (0, "customised\nout in"), done.stderr
    assert done.stderr.startswith("err\noverlaptrace: ")
    assert f"overlaptrace explain {run}" in done.stderr

    trace = run / "launch-0/rank-0.json"
    assert steps_in(trace) == [2, 3, 4]
    assert len(named(trace, "aten::dot")) == 3  # Two optimisers, but one step an iteration.
    overhead = manifest(run)["overhead"]
    assert min(overhead["profiled_step_ns"], overhead["unprofiled_step_ns"]) > 0
    assert "s3cr3t" not in (run / "manifest.json").read_text()

    before = trace.read_bytes()
    again = commands.overlaptrace("record", *options, *JOB, 12)
    assert (again.returncode, again.stdout) == (2, "")
    assert trace.read_bytes() == before


@pytest.mark.parametrize(
    ("job", "expected", "message"),
    [
        ((*JOB, 0), 2, "never stepped"),
        ((*JOB, 1, "captures"), 2, "block of overlaptrace.capture ended after 1 step"),
        pytest.param(
            (*JOB, 9, "profiles"), 2, "already profiles itself", marks=pytest.mark.real_torch
        ),
        (("--", sys.executable, "-c", "print(end='out ')"), 2, "imported torch"),
        (("--", "sh", "-c", "printf 'out '; kill $$"), 4, "was ended by SIGTERM"),
    ],
)
def test_a_job_that_gives_no_capture_finishes_and_is_explained(
    cli, tmp_path, job, expected, message
):
    code, out, err = cli("record", *SHORT, "--out", "run", *job)
    assert (code, out) == (expected, "out ")
    assert message in err
    assert list(tmp_path.iterdir()) == []


def test_a_job_that_fails_during_the_capture_keeps_what_there_is(cli, tmp_path):
    code, _, err = cli("record", *SHORT, "--out", "run", *JOB, 4, "fails")
    assert code == 4
    assert "exited with code 7" in err
    assert steps_in(tmp_path / "run/launch-0/rank-0.json") == [2, 3, 4]
    assert "only part of one" in manifest(tmp_path / "run")["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--", "train.py"), "Put `python` before"),
        (("--delay", "1", "--", "true"), "delay needs duration"),
        (("--duration", "0.1", "--steps", "2", "--", "true"), "not both"),
        (("--duration", "nan", "--", "true"), "number of seconds"),
        (("--figures", SCRIPT, "--", "true"), "exists already"),
    ],
)
def test_unusable_requests_start_nothing(cli, tmp_path, arguments, message):
    code, _, err = cli("record", *arguments)
    assert code == 2
    assert message in err
    assert list(tmp_path.iterdir()) == []


def test_a_restarted_rank_takes_over_and_a_later_one_does_not(cli, tmp_path):
    script = '"$0" "$1" 9 dies; "$0" "$1" 9; "$0" "$1" 4'
    code, _, err = cli("record", *SHORT, "--out", "run", "--", "sh", "-c", script, *JOB[1:])
    assert code == 0, err
    assert steps_in(tmp_path / "run/launch-0/rank-0.json") == [2, 3, 4]
    assert "only the first is captured" in err
    assert "Gave up" not in err


def test_nsight_says_that_it_cannot_follow_a_fork(cli, nsys):
    code, _, err = cli("record", *SHORT, "--profiler", "nsight", "--out", "run", *JOB, 9, "forks")
    assert code == 2
    assert "forked without an exec" in err


@pytest.mark.real_torch
def test_a_child_that_is_forked_during_the_capture_records_nothing(tmp_path):
    script = """
import os, resource, sys, torch, overlaptrace
with overlaptrace.capture(sys.argv[1], skip=0, steps=1) as capture:
    value = torch.ones(1)
    if not os.fork():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(200_000):
            value.add_(value)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, flush=True)
        os._exit(0)
    os.wait()
    capture.step()
"""
    with started(sys.executable, "-c", script, tmp_path) as job:
        grown_kilobytes = int(finish(job).stdout)
    assert grown_kilobytes < 15_000  # Recording takes several hundred bytes an op.


def test_a_script_with_capture_marks_the_steps(cli, tmp_path):
    options = ("--out", "run", "--format", "json", "--figures", "figures.json")
    code, out, err = cli("record", *SHORT, *options, *JOB, 6, "captures")
    assert (code, out) == (0, "out "), err
    assert len(named(tmp_path / "run/launch-0/rank-0.json", "aten::dot")) == 3 * 2
    assert json.loads((tmp_path / "figures.json").read_text())["summary"]["steps"] == 3
    assert not (tmp_path / "ignored").exists()


def test_a_time_window_catches_a_server_that_a_signal_then_stops(tmp_path):
    front_end = (
        "import signal, subprocess, sys\n"
        "server = subprocess.Popen([sys.executable, sys.argv[1], '0', 'serves'])\n"
        "signal.signal(signal.SIGTERM, lambda *_: server.send_signal(signal.SIGINT))\n"
        "sys.exit(server.wait())\n"
    )
    options = ("--duration", "0.1", "--out", tmp_path, "--format", "json", "--figures", "-")
    command = (*OVERLAPTRACE, "record", *options, "--", sys.executable, "-c", front_end, SCRIPT)
    with started(*command) as recorder:
        wait_until(lambda: (tmp_path / "manifest.json").exists() or recorder.poll() is not None)
        recorder.send_signal(signal.SIGTERM)
        done = finish(recorder)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.removeprefix("out "))["summary"]["compute_ns"] > 0
    assert named(tmp_path / "launch-0/rank-0.json", "aten::mm")


@pytest.mark.real_torch
def test_two_torchrun_nodes_share_a_folder_and_stop_together(tmp_path):
    port = free_port()
    record = (*OVERLAPTRACE, "record", *SHORT, "--stop", "--out", tmp_path, "--")
    job = (SCRIPT, 10**9, "distributed")
    with (
        started(*record, *torchrun(port, nodes=2, node=0), *job) as first,
        started(*record, *torchrun(port, nodes=2, node=1), *job) as second,
    ):
        leader, other = finish(first), finish(second)
    assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    assert trace_names(tmp_path) == ["rank-0.json", "rank-1.json"]
    assert "2 ranks, 3 steps" in leader.stderr
    assert "overlaptrace explain" not in other.stderr


def test_a_job_pauses_at_exit_but_only_after_the_capture_that_it_ends_in(cli, tmp_path):
    """The pause is for gloo's threads; `benchmarks/races.py` shows that it is long enough."""
    script = """
import time
def say(moment):
    print(moment, torch.autograd.profiler._is_profiler_enabled)
time.sleep = lambda seconds: say("pause")
import torch
from tests.profiling.job import train
train(4, [])
say("end")
"""
    code, out, err = cli("record", *SHORT, "--out", "run", "--", sys.executable, "-c", script)
    assert (code, out) == (0, "end True\npause False\n"), err
    assert steps_in(tmp_path / "run/launch-0/rank-0.json") == [2, 3, 4]


def test_srun_tasks_agree_on_a_folder_and_profile_the_chosen_rank(tmp_path):
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    job |= {"SLURM_PTY_PORT": "40000"}  # As when the srun is started from an interactive shell.
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = (*OVERLAPTRACE, "record", *SHORT, "--ranks", "1", *JOB, 8, "distributed")
    with (
        started(*command, env=job | {"SLURM_PROCID": "0"}, cwd=tmp_path) as first,
        started(*command, env=job | {"SLURM_PROCID": "1"}, cwd=tmp_path) as second,
    ):
        other, chosen = finish(first), finish(second)
    assert (other.returncode, chosen.returncode) == (0, 0), other.stderr + chosen.stderr
    [run] = (tmp_path / "runs").iterdir()
    assert trace_names(run) == ["rank-1.json"]
    assert (manifest(run)["profiled_ranks"], manifest(run)["world_size"]) == ([1], 2)
    assert "overlaptrace explain" in chosen.stderr


def test_nsight_captures_every_rank_of_a_node_whole(tmp_path, nsys):
    options = (*SHORT, "--profiler", "nsight", "--out", tmp_path)
    job = (*torchrun(free_port(), per_node=2), SCRIPT, 8, "distributed")
    done = commands.overlaptrace("record", *options, "--", *job)
    assert (done.returncode, done.stdout) == (0, "out out "), done.stderr
    assert "Without CUDA" in done.stderr
    assert commands.nsight_report(tmp_path, "ranks-0-to-1", done.stderr).is_file()
    ranks = overlaptrace.analyze(tmp_path).ranks
    assert [(each.rank, len(each.steps), each.comm_bytes) for each in ranks] == [
        (0, 3, 48),
        (1, 3, 48),
    ]
