"""What a scheduler does to `record` and `run`, played with variables and signals."""

import json
import signal
import sys
from contextlib import suppress

import psutil
import pytest

import overlaptrace
from overlaptrace.profiling.in_job.slurm import is_srun_task
from overlaptrace.profiling.launch import signals
from overlaptrace.profiling.workloads.cluster import first_host
from tests.conftest import ROOT
from tests.profiling import commands
from tests.profiling.commands import (
    OVERLAPTRACE,
    TOY,
    finish,
    free_port,
    started,
    torchrun,
    trace_names,
    wait_until,
)

SCRIPT = ROOT / "tests/profiling/job.py"
SHORT = ("--skip", 2, "--steps", 3)
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
# Prints each SIGUSR1, and exits at SIGUSR2.
LISTENER = """
import pathlib, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: (print("checkpoint"), pathlib.Path("saved").touch()))
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(9))
pathlib.Path("ready").touch()
while True:
    time.sleep(0.05)
"""


@pytest.mark.slow
@pytest.mark.parametrize("profiler", ["torch", "nsight"])
@pytest.mark.parametrize("to_everyone", [True, False])
def test_the_job_gets_a_signal_once(tmp_path, request, profiler, to_everyone):
    if profiler == "nsight":
        request.getfixturevalue("nsys")
    command = (
        *OVERLAPTRACE,
        "record",
        "--profiler",
        profiler,
        "--",
        sys.executable,
        "-c",
        LISTENER,
    )
    with started(*command, env=STEP, cwd=tmp_path) as recorder:
        wait_until((tmp_path / "ready").exists)
        for process in commands.family(recorder)[::-1] if to_everyone else ():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR1)
        if not to_everyone:
            recorder.send_signal(signal.SIGUSR1)
        wait_until((tmp_path / "saved").exists)
        recorder.send_signal(signal.SIGUSR2)
        done = finish(recorder)
    assert done.stdout == "checkpoint\n"
    assert "the job exited with code 9" in done.stderr


@pytest.mark.parametrize("number", [*signals.STOP_SIGNALS, signal.SIGUSR1])
def test_a_broadcast_is_known_however_late_the_sibling_runs(monkeypatch, number):
    monkeypatch.setattr(signals, "_BROADCAST_S", 0)
    with signals.handling_signals(print, [number]):  # Or a shell's `&` would make it deaf.
        detector = signals.BroadcastDetector(job_has_own_session=False)
    is_ignored = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
    detector._sibling.send_signal(number)
    assert [detector.was_broadcast(number) for _ in range(2)] == [not is_ignored, False]
    detector.close()


@pytest.mark.slow
@pytest.mark.parametrize("shell", [{"SLURM_PTY_PORT": "40000", "SLURM_STEP_NUM_TASKS": "1"}, {}])
def test_each_command_of_one_slurm_step_gets_a_folder(cli, tmp_path, monkeypatch, shell):
    for name, value in (STEP | shell).items():
        monkeypatch.setenv(name, value)
    for _ in range(2):
        code, _, err = cli("record", *SHORT, "--", sys.executable, SCRIPT, 6)
        assert code == 0, err
    first, second = (tmp_path / "runs").iterdir()
    assert trace_names(first) == trace_names(second) == ["rank-0.json"]
    code, out, err = cli("record", "--out", first, "--", "echo", "ran")
    assert (code, out) == (2, "")
    assert "never written over" in err


@pytest.mark.slow
@pytest.mark.real_torch
def test_plain_srun_starts_one_run(tmp_path):
    step = STEP | {"SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": str(free_port())}
    step |= {"SLURM_PTY_PORT": "40000"}  # As when the srun is started from an interactive shell.
    command = (*OVERLAPTRACE, "run", TOY, "--variant", "once", "--device", "cpu", "--no-report")
    with (
        started(*command, "--format", "json", env=step, cwd=tmp_path) as first,
        started(*command, env=step | {"SLURM_PROCID": "1"}, cwd=tmp_path) as second,
    ):
        leader, other = finish(first), finish(second)
    assert (leader.returncode, other.returncode, other.stdout) == (0, 0, ""), leader.stderr
    assert json.loads(leader.stdout)["summary"]["ranks"] == 2
    [run] = tmp_path.glob("runs/*/*")
    assert trace_names(run) == ["rank-0.json", "rank-1.json"]


@pytest.mark.parametrize(
    ("variables", "on_a_terminal", "is_task"),
    [
        ({}, True, True),
        ({"SLURM_PTY_PORT": "40000"}, False, True),
        ({"SLURM_PTY_PORT": "40000"}, True, False),
        ({"SLURM_PTY_PORT": "40000", "SLURM_STEP_NUM_TASKS": "1"}, False, False),
        ({"SLURM_STEP_ID": "4294967290"}, False, False),
    ],
)
def test_a_task_is_told_from_an_interactive_shell(monkeypatch, variables, on_a_terminal, is_task):
    for name, value in (STEP | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("os.isatty", lambda descriptor: on_a_terminal)
    assert is_srun_task() == is_task


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[007-009,012],c", "gpu007"), ("r[1,3]-n[05-08]", "r1-n05")],
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.slow
def test_ranks_do_not_wait_for_nsys_to_write_its_report(tmp_path, nsys):
    """Here nsys cannot stop or export until both ranks have run every step, as it is so slow."""
    slow = tmp_path / "nsys"
    slow.write_text(
        f'#!/bin/sh\ncase "$1" in stop|export)\n'
        f'  until [ -e "{tmp_path}/0" -a -e "{tmp_path}/1" ]; do sleep 0.1; done\n'
        f'esac\nexec "{nsys}" "$@"\n'
    )
    slow.chmod(0o755)
    script = tmp_path / "train.py"
    script.write_text(
        "import os, pathlib\nfrom tests.profiling.job import train\n"
        "train(40, ['distributed'])\n"
        "pathlib.Path(__file__).with_name(os.environ['RANK']).touch()\n"
    )
    options = (*SHORT, "--profiler", "nsight", "--out", tmp_path / "run")
    job = (*torchrun(free_port(), per_node=2), script)
    variables = {"OVERLAPTRACE_NSYS": str(slow)}
    done = commands.overlaptrace("record", *options, "--", *job, env=variables)
    assert done.returncode == 0, done.stderr
    assert commands.nsight_report(tmp_path / "run", "ranks-0-to-1", done.stderr).is_file()
    assert overlaptrace.analyze(tmp_path / "run").summary.steps == 3
