"""Local processes and a real Dask cluster give exactly what one process does."""

import gzip
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import overlaptrace
from overlaptrace.model.settings import Settings
from overlaptrace.parsers.chrome import file, segments
from overlaptrace.tables import job as route
from overlaptrace.tables.storage import packing
from overlaptrace.tables.workers.parallel import ProcessPool, usable_cores
from tests.traces import GEMM, cli, cli_process, codes, simple

pytestmark = pytest.mark.slow

ALONE = Settings(cache=False, jobs=1)
RANKS = 12


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    for rank in range(RANKS):
        simple(rank, RANKS, hidden=rank).write(folder / f"{rank}.json")
    return folder


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(packing, "BATCH_SIZE", 1)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as connected:
        yield connected


def workers():
    """This process's children, less the resource trackers that end with it."""
    children = psutil.Process().children()
    return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


def test_a_script_needs_no_main_guard(job, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import overlaptrace, overlaptrace.tables.storage.packing as packing\n"
        "packing.BATCH_SIZE = 4\n"
        f"print(overlaptrace.analyze({str(job)!r}, settings={{'jobs': 2}}).summary.ranks)"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == (f"{RANKS}\n", "")


def test_processes(job):
    children = workers()
    shared = overlaptrace.explain(job, settings=Settings(cache=False, jobs=2))
    assert shared == overlaptrace.explain(job, settings=ALONE)
    assert workers() == children


@pytest.mark.parametrize("form", ["plain", "gzip", "gzip cut off", "gzip with no room"])
def test_one_file_split_among_processes(tmp_path, monkeypatch, form):
    builder = simple()
    for start in range(1000, 200_000, 100):
        builder.kernel(GEMM, start, start + 50, launch=start - 9)
    path = builder.write(tmp_path / "t.json")
    if form != "plain":
        path.write_bytes(gzip.compress(path.read_bytes())[: -999 if "cut" in form else None])
    if "no room" in form:
        monkeypatch.setattr(file, "_SHARE_OF_FREE_SPACE", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(route, "_WORTH_SPLITTING_BYTES", 0)
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 20_000)
    split = overlaptrace.load(path, settings=Settings(cache=False, jobs=2))
    alone = overlaptrace.load(path, settings=ALONE)
    assert split.intervals.equals(alone.intervals)
    assert split.warnings == alone.warnings
    assert ("cut_off" in codes(split)) == ("cut" in form)
    assert list(tmp_path.iterdir()) == [path]


def test_workers_end_with_the_hosts_tables_and_return_when_needed(job):
    children = workers()
    with route.open_job([job], Settings(cache=False, jobs=2)) as opened:
        assert workers() != children
        opened.load()
        assert workers() == children
        assert len(list(opened.ranks())) == RANKS


def test_workers_can_start_before_polars_is_imported():
    script = "import sys, overlaptrace.api; print('polars' in sys.modules, 'numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False False\n"


@pytest.mark.parametrize("before", ["", "import polars"])
def test_forked_and_fresh_workers_are_set_up_alike(before):
    script = f"""{before}
import os, sys
from loky import process_executor
from overlaptrace.tables.workers.parallel import ProcessPool
assert process_executor._MAX_MEMORY_LEAK_SIZE > 0
sys.is_parent = True
with ProcessPool(1) as pool:
    print(*pool.map(eval, [
        "hasattr(__import__('sys'), 'is_parent')", "__import__('polars').thread_pool_size()"
    ]))
"""
    forked = not before and sys.platform == "linux"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{forked} 1\n"


def test_a_file_that_changes_while_it_is_split_is_read_again(tmp_path, monkeypatch):
    path, read_apart = simple(hidden=1).write(tmp_path / "t.json"), route._read_apart

    def read_then_change(*arguments):
        processes = read_apart(*arguments)
        simple(hidden=20).write(path)
        return processes

    monkeypatch.setattr(route, "_WORTH_SPLITTING_BYTES", 0)
    monkeypatch.setattr(route, "_read_apart", read_then_change)
    assert overlaptrace.analyze(path, settings=Settings(jobs=2)).summary.hidden_ns == 1000
    assert overlaptrace.analyze(path, settings=Settings(jobs=1)).summary.hidden_ns == 20_000


def test_a_workers_error_and_its_death_reach_the_caller(tmp_path):
    simple().write(tmp_path / "a.json")
    (tmp_path / "rank1.json").write_text('{"traceEvents": []}')
    with pytest.raises(overlaptrace.InputError, match=r"rank1\.json"):
        overlaptrace.analyze(tmp_path, settings=Settings(jobs=2))
    with pytest.raises(overlaptrace.InputError, match="ended unexpectedly"), ProcessPool(2) as pool:
        list(pool.map(os._exit, [7]))


def test_dask_by_client_and_by_address(job, client):
    uncached = Settings(cache=False)
    expected = overlaptrace.explain(job, settings=ALONE)
    assert overlaptrace.explain(job, settings=uncached, client=client) == expected
    arguments = ("analyze", job.name, "--format", "json", "--no-cache")
    remote = cli_process(*arguments, "--scheduler", client.scheduler.address, cwd=job.parent)
    assert remote.stdout == cli(*arguments, cwd=job.parent).stdout != ""


class DiesMidway(WorkerPlugin):
    """Kills the first worker that begins a task after it has finished one."""

    def __init__(self, marker):
        self.marker, self.has_result = marker, False

    def transition(self, key, start, finish, **details):
        self.has_result |= (start, finish) == ("executing", "memory")
        if self.has_result and finish == "executing":
            with suppress(FileExistsError):
                self.marker.mkdir()
                os.kill(os.getpid(), signal.SIGKILL)


def test_dask_with_a_worker_killed_midway(job, client, tmp_path):
    client.register_plugin(DiesMidway(tmp_path / "died"))
    result = overlaptrace.explain(job, settings=Settings(cache=False), client=client)
    assert (tmp_path / "died").exists()
    assert result == overlaptrace.explain(job, settings=ALONE)


def test_a_containers_cpu_quota_bounds_the_processes(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(128)), raising=False)
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda cores: 2)
    assert usable_cores() == 2
