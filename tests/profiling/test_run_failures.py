import signal
import sys
import tempfile
from types import SimpleNamespace

import psutil
import pytest

from tests.profiling import commands
from tests.profiling.commands import OVERLAPTRACE, TOY, finish, is_running, started, wait_until

pytestmark = pytest.mark.slow

SHORT = ("--device", "cpu", "--warmup", "1", "--steps", "1")


def logged_pids(log):
    """Each rank, and a child that it started."""
    lines = log.read_text().splitlines() if log.exists() else []
    return [int(pid) for line in lines for pid in line.split()[2:]]


def assert_all_end(pids):
    assert pids
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        pytest.param(
            "segfault",
            ["rank 1 was ended by SIGSEGV (warm-up step 1 of 1)", "in misbehave"],
            marks=pytest.mark.real_torch,
        ),
        ("breaks the profiler", ["rank 1 failed (saving the trace)", "wrote no trace"]),
        ("exit", ["rank 1 exited with code 0"]),
        pytest.param(
            "profiles",
            ["rank 1 failed", "starts torch.profiler itself"],
            marks=pytest.mark.real_torch,
        ),
    ],
)
def test_the_rank_that_died_is_named_and_not_its_peer(cli, tmp_path, fault, expected):
    out, log = tmp_path / "out", tmp_path / "log"
    options = ("--set", f"fault={fault}", "--set", f"log={log}", "--out", out)
    code, result, err = cli("run", TOY, *SHORT, *options)
    assert (code, result) == (4, "")
    assert all(text in err for text in expected), err
    assert "by peer" not in err
    assert not out.exists()
    assert_all_end(logged_pids(log))


def test_a_rank_that_ignores_sigterm_is_killed_once_its_peer_has_failed(tmp_path):
    rank = """
import os, pathlib, signal, time
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pathlib.Path("deaf").touch()
    time.sleep(600)
while not pathlib.Path("deaf").exists():
    time.sleep(0.01)
raise SystemExit(7)
"""
    script = (
        "import sys; from overlaptrace.profiling.workloads import node\n"
        "node.RANK_COMMAND, node._GRACE_S = [sys.executable, '-c', sys.argv[1]], 1\n"
        "sys.exit(node.run_ranks(2))"
    )
    with started(sys.executable, "-c", script, rank, cwd=tmp_path) as node:
        done = finish(node)
    assert done.returncode == 1
    assert [line.split()[-1] for line in done.stdout.splitlines()] == ["7", "-9"]


def test_nsys_reports_a_death_late_and_the_peer_is_still_not_blamed(cli, tmp_path, nsys):
    options = ("--set", "fault=segfault", "--profiler", "nsight", "--out", tmp_path / "out")
    code, _, err = cli("run", TOY, *SHORT, *options)
    assert code == 4
    assert "rank 1 was ended by SIGSEGV" in err


def test_an_error_is_shown_and_finished_variants_are_kept(cli, tmp_path):
    options = ("--set", "fault=raise", "--set", "faulty_variant=twice", "--out", tmp_path)
    code, _, err = cli("run", TOY, *SHORT, *options)
    assert code == 4
    assert "rank 1 failed (warm-up step 1 of 1)" in err
    assert err.strip().endswith("ArithmeticError: the toy broke")
    assert "by peer" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["once"]
    assert cli("analyze", tmp_path / "once")[0] == 0


def test_a_hang_shows_where_each_rank_stands(cli, tmp_path, monkeypatch):
    # The runner's clock stands still until the hang has begun, and then races. Its pause for the
    # ranks' stacks lasts until both have been written.
    log, readings = tmp_path / "log", iter(range(0, 10**9, 20))

    def have_answered():
        stacks = [path.read_text() for path in tmp_path.glob("overlaptrace-*/*/*.stacks")]
        return sum("in _run_module_as_main" in text for text in stacks) == 2

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    clock = SimpleNamespace(
        monotonic=lambda: next(readings) if log.with_suffix(".asleep").exists() else 0,
        sleep=lambda seconds: wait_until(have_answered),
    )
    monkeypatch.setattr("overlaptrace.profiling.workloads.launcher.time", clock)
    code, _, err = cli("run", TOY, *SHORT, "--set", "fault=hang", "--set", f"log={log}")
    assert code == 4
    assert "no rank made progress for 120 s" in err
    assert "Rank 0 is stuck" in err
    assert "in fall_asleep" in err.partition("Rank 1 is stuck (warm-up step 1 of 1)")[2]
    assert_all_end(logged_pids(log))


@pytest.mark.parametrize(
    ("number", "profiler"),
    [(signal.SIGINT, "torch"), (signal.SIGKILL, "torch"), (signal.SIGTERM, "nsight")],
)
def test_nothing_outlives_the_runner(tmp_path, request, number, profiler):
    if profiler == "nsight":
        request.getfixturevalue("nsys")
    out, log = tmp_path / "out", tmp_path / "log"
    options = ("--set", "fault=hang", "--set", f"log={log}", "--profiler", profiler, "--out", out)
    with started(*OVERLAPTRACE, "run", TOY, *SHORT, *options) as runner:
        wait_until(log.with_suffix(".asleep").exists)
        pids = [each.pid for each in psutil.Process(runner.pid).children(recursive=True)]
        runner.send_signal(number)
        done = finish(runner)
    assert_all_end(pids + logged_pids(log))
    if number == signal.SIGKILL:
        assert (out / "once/UNFINISHED").exists()
    else:
        assert done.returncode == 130
        assert "Traceback" not in done.stderr
        assert not out.exists()


@pytest.mark.real_torch
def test_every_node_hears_the_first_real_error(tmp_path):
    arguments = (*OVERLAPTRACE, "run", TOY, *SHORT, "--set", "fault=raise", "--out", tmp_path)
    job = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    job["MASTER_PORT"] = str(commands.free_port())
    with (
        started(*arguments, env=job | {"RANK": "0"}) as first,
        started(*arguments, env=job | {"RANK": "1"}) as second,
    ):
        for done in (finish(first), finish(second)):
            assert done.returncode == 4
            assert done.stderr.strip().endswith("ArithmeticError: the toy broke")
    assert list(tmp_path.iterdir()) == []
