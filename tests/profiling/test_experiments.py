"""Sweeps, repeats and --stop, on real processes."""

import json
import shutil
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest

import overlaptrace
from tests.conftest import ROOT
from tests.profiling import commands
from tests.profiling.commands import (
    OVERLAPTRACE,
    finish,
    free_port,
    is_running,
    manifest,
    named,
    started,
    torchrun,
    trace_names,
    wait_until,
)

pytestmark = pytest.mark.slow

ENDLESS = ROOT / "tests/profiling/endless.py"
SHORT = ("--skip", 3, "--steps", 2, "--stop")
# Its first argument is a log. It hangs at its third start, and otherwise trains for ever.
COUNTING = """
import os, sys, time
with open(sys.argv[1], "a+") as log:
    print(os.environ["X"], os.getpid(), file=log, flush=True)
    log.seek(0)
    if len(log.readlines()) == 3:
        time.sleep(600)
import torch
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0)
while True:
    (weight @ weight).backward()
    optimizer.step()
"""


def logged(log):
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def test_a_sweep_of_bucket_counts_on_an_endless_job(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cr3t_value")
    log, out = tmp_path / "log", tmp_path / "out"
    job = (*torchrun(free_port(), per_node=2), ENDLESS, log, "{BUCKETS}", "hf_s3cr3t_value")
    options = ("--sweep", "BUCKETS=4,oom,1", "--repeats", 2, "--out", out, "--format", "json")
    code, result, err = cli("record", *SHORT, *options, "--figures", "-", "--", *job)
    assert code == 0, err

    events = logged(log)
    began = [value for event, value, rank, _ in events if (event, rank) == ("began", "0")]
    assert began == ["4", "1"] * 2
    assert sum(event == "finally" for event, *_ in events) == 8
    assert not any(is_running(int(pid)) for *_, pid in events)
    assert "[4/5] BUCKETS=4, launch 1 (about " in err
    assert "Traceback" not in err.partition("BUCKETS=1, launch 0")[2]

    *ranked, failed = json.loads(result)["variants"]
    assert (failed["name"], failed["step"]) == ("BUCKETS=oom", None)
    assert "OutOfMemoryError: tried to allocate 80 GiB" in failed["failure"]
    assert {path.name for path in out.iterdir()} == {"BUCKETS=1", "BUCKETS=4", "FAILED-VARIANTS"}
    (stored,) = json.loads((out / "FAILED-VARIANTS").read_text())["variants"]
    assert (stored["name"], stored["swept"]) == ("BUCKETS=oom", {"BUCKETS": "oom"})
    assert stored["reason"].endswith("OutOfMemoryError.")
    # The stand-in's product takes 1 ms and an all-reduce half of one, so the base comes last.
    steps = [(row["name"], row["step"]["mean_ns"]) for row in ranked]
    assert steps == [("BUCKETS=1", 1_500_000), ("BUCKETS=4", 3_000_000)]
    for row in ranked:
        assert len(row["launches"]) == 2
        assert row["unprofiled_step"]["mean_ns"] > 0
        assert 100e6 < row["peak_memory_bytes"] < 200e6  # The script holds 100 MB.
    for name, calls in (("BUCKETS=4", 4), ("BUCKETS=1", 1)):
        assert len(named(out / name / "launch-1/rank-1.json", "gloo:all_reduce")) == 2 * calls
    described = manifest(out / "BUCKETS=1")
    assert (described["swept"], described["command"][-2:]) == ({"BUCKETS": "1"}, ["1", "***"])
    assert [list(each["peak_memory_bytes"]) for each in described["launches"]] == [["0", "1"]] * 2
    assert overlaptrace.compare(out).base.name == "BUCKETS=4"


def test_two_nodes_repeat_and_stop_together(tmp_path):
    port, out = free_port(), tmp_path / "out"
    record = (*OVERLAPTRACE, "record", *SHORT, "--repeats", 2, "--ranks", 1, "--out", out, "--")
    job = (ENDLESS, tmp_path / "log", 1)
    with (
        started(*record, *torchrun(port, nodes=2, node=0), *job) as first,
        started(*record, *torchrun(port, nodes=2, node=1), *job) as second,
    ):
        other, chosen = finish(first), finish(second)
    assert (other.returncode, chosen.returncode) == (0, 0), other.stderr + chosen.stderr
    assert trace_names(out, 0) == trace_names(out, 1) == ["rank-1.json"]
    assert "overlaptrace explain" in chosen.stderr
    assert "overlaptrace explain" not in other.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_experiment_that_is_killed_carries_on(tmp_path, number):
    log, out = tmp_path / "log", tmp_path / "out"
    options = ("record", *SHORT, "--sweep", "X=a,b", "--repeats", 2, "--out", out)
    job = ("--", sys.executable, "-c", COUNTING, log)
    with started(*OVERLAPTRACE, *options, *job) as recorder:
        wait_until(lambda: len(logged(log)) == 3)
        family = psutil.Process(recorder.pid).children(recursive=True)
        recorder.send_signal(number)
        done = finish(recorder)
    wait_until(lambda: not any(is_running(each.pid) for each in family))
    if number == signal.SIGTERM:
        assert done.returncode == 130
        assert f"repeat the command with --out {out}" in done.stderr
    assert overlaptrace.analyze(out / "X=a").summary.launches == 1
    first = (out / "X=a/launch-0/rank-0.json").read_bytes()

    other = commands.overlaptrace(*options, *job, "another")
    assert other.returncode == 2
    assert "recorded with another command" in other.stderr
    if number == signal.SIGKILL:
        done = commands.overlaptrace(*options, *job)
        assert done.returncode == 0, done.stderr
        assert "Carrying on from 2 finished launches" in done.stderr
        assert [value for value, _ in logged(log)] == ["a", "b", "a", "a", "b"]
        assert (out / "X=a/launch-0/rank-0.json").read_bytes() == first
        assert overlaptrace.analyze(out / "X=b").summary.launches == 2


def test_an_endless_job_that_cannot_be_captured_is_stopped(cli, monkeypatch):
    monkeypatch.setenv("X", "a")
    code, _, err = cli("record", *SHORT, "--ranks", 3, "--", sys.executable, "-c", COUNTING, "log")
    assert code == 2
    assert "Rank 3 was chosen, but the job has only 1 rank" in err


def test_a_swept_value_stays_one_word_and_inside_the_folder(cli, tmp_path):
    values = ["../../up", "a b; touch ran", "$(touch ran){X}", "-rf", "é" * 300]
    script = "import os, sys; assert sys.argv[1:] == ['<' + os.environ['X'] + '>', '{Y}']; exit(7)"
    job = (sys.executable, "-c", script, "<{X}>", "{Y}")
    code, _, err = cli("record", "--sweep", f"X={','.join(values)}", "--out", "out", "--", *job)
    assert code == 4
    assert err.count("is left out: the job exited with code 7") == len(values)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--sweep", "BUCKET"), "expected NAME=A,B"),
        (("--sweep", "a-b=1"), "expected NAME=A,B"),
        (("--sweep", "X=1,"), "a value is empty"),
        (("--sweep", "X=1,1"), "given twice"),
        (("--sweep", "X=1", "--sweep", "X=2"), "swept twice"),
        ([word for name in "ABCDEFGHIJ" for word in ("--sweep", f"{name}=0,1")], "1,024 variants"),
        (("--ref", "main"), "needs a git repository"),
        (("--max-repeats", 5), "needs variants to compare"),
        (("--sweep", "X=1,2", "--repeats", 5, "--max-repeats", 4), "is more than"),
        (("--step-range", "("), "not a regular expression"),
        (("--step-range", "a", "--step-module", "B"), "not both"),
    ],
)
def test_bad_input_starts_no_job(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    code, _, err = cli("record", *arguments, "--", "touch", "ran")
    assert code == 2
    assert message in err
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_starts_no_job(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4000))
    code, _, err = cli("record", "--repeats", 2, "--out", "out", "--", "touch", "ran")
    assert code == 2
    assert "out: its disk has 4.00 kB free" in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("file", ["out/launch-0/rank-0.json", "out/manifest.json"])
def test_someone_elses_folder_is_not_carried_on(cli, tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("theirs")
    code, _, err = cli("record", "--repeats", 2, "--out", "out", "--", "touch", "ran")
    assert (code, (tmp_path / "ran").exists()) == (2, False)
    assert "never written over" in err
    assert (tmp_path / file).read_text() == "theirs"
