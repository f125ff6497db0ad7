"""How a job is stopped: it looks interrupted, and nothing that it saves is cut off."""

import signal
import sys
from pathlib import Path

import psutil
import pytest

from overlaptrace.cli import record
from overlaptrace.profiling.launch import activity, ending, peers, stopping
from overlaptrace.profiling.launch.activity import file_being_saved
from overlaptrace.profiling.launch.command import CommandLauncher
from overlaptrace.profiling.launch.peers import Peers
from tests.profiling.commands import (
    OVERLAPTRACE,
    finish,
    free_port,
    is_running,
    started,
    torchrun,
    trace_names,
    wait_until,
)

pytestmark = pytest.mark.slow

SHORT = ("--skip", 2, "--steps", 2, "--out", "run")
STOP = ("record", *SHORT, "--stop", "--")
SCRIPT = """
import atexit, itertools, json, os, pathlib, signal, subprocess, sys, time

def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def save():
    with open("checkpoint", "w") as file:
        print("half", file=file, flush=True)
        until("go on")
        print("whole", file=file)

def blocked_s():
    reports = pathlib.Path(os.environ["OVERLAPTRACE_RECORD"]).glob("*.report")
    latest = [json.loads(each.read_text().split("\\n")[-2]) for each in reports]
    return max(each["blocked_s"] for each in latest if each["progress"] != "left")

{before}
import torch, torch.distributed as dist
rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)

def train(steps=None):
    for _ in itertools.islice(itertools.count(), steps):
        (weight @ weight).backward()
        if dist.is_initialized():
            dist.all_reduce(weight.grad)
        optimizer.step()

try:
    {body}
finally:
    {last}
"""
COPY = "until [ -e 'go on' ]; do sleep 0.02; done; echo half > checkpoint; echo whole >> checkpoint"


def script(folder, last="pass", before="", body="train()"):
    (folder / "train.py").write_text(SCRIPT.format(before=before, body=body, last=last))
    return sys.executable, "train.py"


def is_saved(folder):
    return (folder / "checkpoint").read_text() == "half\nwhole\n"


def release_on(words, monkeypatch, tmp_path):
    """`record` says at once what it waits for, and the job's save goes on after these words."""
    say = record._say

    def say_and_release(line):
        say(line)
        if words in line:
            (tmp_path / "go on").touch()

    monkeypatch.setattr(record, "_say", say_and_release)
    monkeypatch.setattr(ending, "_NOTICE_S", 0)


@pytest.fixture
def impatient(monkeypatch, tmp_path):
    release_on("Waiting for", monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("starter", "last"),
    [
        (("make",), "pass"),
        (("make", "-i"), "pass"),
        (("bash", "-c", "$JOB; touch published"), "sys.exit(0)"),
        ((sys.executable, "driver.py"), "os._exit(0)"),
        ((sys.executable, "-c", "import os; os.system('$JOB'); open('published', 'w')"), "pass"),
    ],
)
def test_whatever_started_the_job_does_not_go_on(cli, tmp_path, monkeypatch, starter, last):
    job = script(tmp_path, last)
    if starter[0] == "make":
        job = (*torchrun(free_port(), per_node=2), "train.py")
    monkeypatch.setenv("JOB", " ".join(job))
    (tmp_path / "Makefile").write_text("published: model\n\ttouch $@\nmodel:\n\t$(JOB)\n")
    (tmp_path / "driver.py").write_text(
        "import os, subprocess\n"
        "try:\n    subprocess.run(os.environ['JOB'].split())\n    open('published', 'w')\n"
        "finally:\n    open('tidied', 'w')\n"
    )
    code, _, err = cli(*STOP, *starter)
    assert code == 0, err
    assert "Stopping the job" in err
    assert not (tmp_path / "published").exists()
    assert (tmp_path / "tidied").exists() == ("driver.py" in starter)


def test_make_does_not_delete_the_checkpoint_that_is_its_target(cli, tmp_path):
    job = " ".join(script(tmp_path, "open('model.pt', 'w').write('weights')"))
    (tmp_path / "Makefile").write_text(f"model.pt:\n\t{job}\n")
    assert cli(*STOP, "make")[0] == 0
    assert (tmp_path / "model.pt").read_text() == "weights"


@pytest.mark.parametrize(
    "body",
    [
        "thread = __import__('threading').Thread(target=train); thread.start(); thread.join()",
        "for _ in range(99):\n        try: train(1)\n        except: pass",
    ],
    ids=["in a thread", "under a bare except"],
)
def test_a_script_does_not_go_on_past_its_training(cli, tmp_path, body):
    code, _, err = cli(*STOP, *script(tmp_path, body=f"{body}\n    open('published', 'w')"))
    assert (code, (tmp_path / "published").exists()) == (0, False), err


def test_a_launcher_finishes_its_own_saving_before_the_next_is_interrupted(
    cli, tmp_path, monkeypatch
):
    release_on("Waiting for bash (process ", monkeypatch, tmp_path)
    (tmp_path / "run.sh").write_text(f'trap "{COPY}" EXIT\n"$@"\n')
    driver = "import subprocess, sys; subprocess.run(['bash', 'run.sh', *sys.argv[1:]])"
    assert cli(*STOP, sys.executable, "-c", driver, *script(tmp_path))[0] == 0
    assert is_saved(tmp_path)


@pytest.mark.parametrize(
    "busy",
    [
        "file = open('checkpoint', 'w')",
        "import socket; server = socket.create_server(('127.0.0.1', 0)); "
        "client = socket.create_connection(server.getsockname())",
    ],
    ids=["with a file open", "with a connection open"],
)
def test_a_slow_save_is_not_taken_for_idleness(cli, tmp_path, monkeypatch, busy):
    """The save goes on until `record` has found the job idle for long enough, three times."""
    idle = []

    def idle_s(*arguments):
        idle.append((tmp_path / "began").exists())
        if sum(idle) == 6:
            (tmp_path / "go on").touch()
        return 999 * (0 < sum(idle) < 6)

    monkeypatch.setattr(activity.Activity, "idle_s", idle_s)
    job = script(tmp_path, f"{busy}; open('began', 'w'); until('go on'); save()")
    assert cli(*STOP, *job)[0] == 0
    assert is_saved(tmp_path)


def test_a_starter_that_ignores_signals_sees_the_exit_code_of_ctrl_c(cli, tmp_path):
    shell = 'trap "" INT TERM; "$@"; echo $? > code'
    assert cli(*STOP, "sh", "-c", shell, "sh", *script(tmp_path))[0] == 0
    assert (tmp_path / "code").read_text() == "130\n"


def test_a_job_that_ends_by_itself_after_the_capture_is_not_interrupted(cli, tmp_path):
    job = script(tmp_path, body="train(6)")
    shell = '"$@"; until [ -e run/manifest.json ]; do sleep 0.02; done; sleep 0.3; touch published'
    code, _, err = cli(*STOP, "sh", "-c", shell, "sh", *job)
    assert (code, "Stopping" in err) == (0, False), err
    assert (tmp_path / "published").exists()


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    "habit",
    [
        {"last": "save()"},
        {"before": "atexit.register(save)"},
        {"last": "__import__('threading').Thread(target=save).start()"},
    ],
    ids=["finally", "an exit handler older than torch", "a thread"],
)
def test_a_rank_that_saves_is_waited_for(cli, tmp_path, habit):
    code, _, err = cli(*STOP, *script(tmp_path, **habit))
    assert (code, is_saved(tmp_path)) == (0, True), err
    assert "Waiting for rank 0 (process " in err


@pytest.mark.parametrize("option", [("--stop",), ("--repeats", 1)])
def test_a_copy_in_the_background_is_waited_for(cli, tmp_path, monkeypatch, option):
    # `timeout` is named before it if it has not quite ended.
    release_on(" sh (process ", monkeypatch, tmp_path)
    job = script(tmp_path, f"subprocess.Popen({COPY!r}, shell=True)", body="train(20)")
    code, _, err = cli("record", *SHORT, *option, "--", "timeout", 999, *job)
    assert (code, is_saved(tmp_path)) == (0, True), err
    assert "Waiting for what the job left running: " in err


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    "habit",
    [
        {"last": "save()", "body": "while True: train(1); time.sleep(0.01)"},
        {"last": "save()", "body": "while True: weight @ weight; time.sleep(0.01)"},
        {
            "before": "signal.signal(signal.SIGTERM, lambda *_: (save(), sys.exit()))",
            "body": "while True: weight @ weight; time.sleep(0.01)",
        },
    ],
    ids=["with steps", "a server", "a server that handles SIGTERM"],
)
def test_a_job_saves_after_a_time_window_too(cli, tmp_path, habit):
    job = script(tmp_path, **habit)
    shell = ("sh", "-c", '"$@" & wait', "sh")  # Which leaves the job deaf to SIGINT.
    code, _, err = cli("record", "--duration", 0.05, "--stop", "--out", "run", "--", *shell, *job)
    assert (code, is_saved(tmp_path)) == (0, True), err
    assert "Traceback" not in err


def test_a_rank_may_wait_in_a_collective_for_one_that_saves(cli, tmp_path, monkeypatch):
    """Rank 2 has left, and rank 1 waits for longer than a hang takes."""
    monkeypatch.setattr(ending, "_HANG_S", 0.1)
    last = """
    if rank == 0:
        while blocked_s() < 2:
            time.sleep(0.05)
        open("checkpoint", "w").write("half\\nwhole\\n")
        dist.destroy_process_group()
        while blocked_s():  # Until rank 1 has said that this has freed it.
            time.sleep(0.05)
    elif rank == 1:
        dist.barrier()"""
    script(tmp_path, last)
    code, _, err = cli(*STOP, *torchrun(free_port(), per_node=3), "train.py")
    assert (code, is_saved(tmp_path)) == (0, True), err
    assert "hung" not in err


@pytest.mark.real_torch
def test_ranks_that_hang_in_collectives_are_ended(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(ending, "_HANG_S", 0.1)
    script(
        tmp_path, "dist.recv(weight.grad, 1) if rank == 0 else dist.irecv(weight.grad, 0).wait()"
    )
    variables = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    shell = f'export {variables}; RANK=0 "$0" train.py & RANK=1 "$0" train.py; touch published'
    code, _, err = cli(*STOP, "sh", "-c", shell, sys.executable)
    assert code == 0, err
    assert "Ending what has hung in a collective" in err
    assert trace_names(tmp_path / "run") == ["rank-0.json", "rank-1.json"]
    assert not (tmp_path / "published").exists()


def test_a_rank_that_counts_more_steps_does_not_hold_its_peer_for_ever(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "_LONGEST_PAUSE_S", 0.1)
    script(tmp_path, body="while True: train(1); rank or (weight.backward(), optimizer.step())")
    code, _, err = cli(*STOP, *torchrun(free_port(), per_node=2), "train.py")
    assert (code, "Stopping the job" in err) == (0, True), err


def test_what_does_nothing_at_all_is_ended_at_last(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(ending, "_IDLE_S", 0.1)
    monkeypatch.setattr(activity, "_SAMPLE_S", 0.1)
    idler = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(999)'])"
    code, _, err = cli(*STOP, *script(tmp_path, idler))
    assert (code, "has not computed, read or written" in err) == (0, True), err


def test_ctrl_c_ends_the_wait_and_keeps_the_capture(tmp_path):
    before = "open('pid', 'w').write(str(os.getpid())); file = open('checkpoint', 'w')"
    job = script(tmp_path, "until('go on')", before)
    with started(*OVERLAPTRACE, *STOP, *job, cwd=tmp_path) as recorder:
        said = next(line for line in recorder.stderr if "Waiting for" in line)
        recorder.send_signal(signal.SIGINT)
        done = finish(recorder)
    assert f"writing {tmp_path / 'checkpoint'}). Ctrl-C ends the job" in said
    assert (done.returncode, trace_names(tmp_path / "run")) == (130, ["rank-0.json"])
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_a_job_finishes_its_save_even_if_record_is_killed(tmp_path):
    with started(*OVERLAPTRACE, *STOP, *script(tmp_path, "save()"), cwd=tmp_path) as recorder:
        wait_until((tmp_path / "checkpoint").exists)
        children = psutil.Process(recorder.pid).children()
        [watchdog] = [each for each in children if "workspace" in " ".join(each.cmdline())]
        [stop_file] = Path(watchdog.cmdline()[3]).glob("*/stop")
        asked_at = stop_file.stat().st_mtime_ns
        recorder.kill()
        wait_until(lambda: stop_file.stat().st_mtime_ns != asked_at)  # The watchdog has taken over.
        (tmp_path / "go on").touch()
        finish(recorder)
    wait_until(lambda: not is_running(watchdog.pid))
    assert is_saved(tmp_path)


def test_a_fault_of_our_own_does_not_kill_the_job(cli, tmp_path, monkeypatch):
    def fail(*arguments):
        (tmp_path / "go on").touch()
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(CommandLauncher, "watch", fail)
    assert cli("record", *SHORT, "--", *script(tmp_path, "save()", body="train(9)"))[0] == 2
    assert is_saved(tmp_path)


def test_a_node_stays_until_the_other_has_saved(tmp_path):
    script(tmp_path, "rank and save()")
    port = free_port()
    with (
        started(*OVERLAPTRACE, *STOP, *torchrun(port, nodes=2), "train.py", cwd=tmp_path) as first,
        started(
            *OVERLAPTRACE, *STOP, *torchrun(port, nodes=2, node=1), "train.py", cwd=tmp_path
        ) as second,
    ):
        assert any("Waiting for the ranks on other nodes" in line for line in first.stderr)
        (tmp_path / "go on").touch()
        assert (finish(first).returncode, finish(second).returncode) == (0, 0)
    assert is_saved(tmp_path)
    assert not list((tmp_path / "run").glob(".nodes*"))


def test_nodes_see_each_others_state_until_one_falls_silent(tmp_path, monkeypatch):
    first, second = Peers(tmp_path, 8, 16), Peers(tmp_path, 8, 16)
    first.tell(leaving=True, busy=False)
    assert first.are_leaving()  # The second has yet to join.
    second.tell(leaving=True, busy=False)
    assert (first.are_leaving(), first.are_busy(), first.some_have_left()) == (True, False, False)
    second.tell(leaving=False, busy=False)
    assert (first.are_leaving(), first.some_have_left()) == (False, True)
    assert second.are_leaving()
    monkeypatch.setattr(peers, "_PATIENCE_S", 0)
    assert not second.are_leaving()


@pytest.mark.parametrize(
    ("name", "mode", "is_saving"),
    [("a.pt", "wb", True), ("a.pt", "rb", False), ("a.log", "a", False), ("scratch/a", "w", False)],
)
def test_which_open_files_are_being_saved(tmp_path, name, mode, is_saving):
    (tmp_path / "scratch").mkdir()
    (tmp_path / name).touch()
    with (tmp_path / name).open(mode) as file:
        holder = psutil.Popen(["cat"], stdin=-1, pass_fds=[file.fileno()])
    found = file_being_saved(holder, tmp_path / "scratch")
    holder.communicate()
    assert found == (str(tmp_path / name) if is_saving else None)
