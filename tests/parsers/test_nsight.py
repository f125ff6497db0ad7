import json
import sqlite3
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import overlaptrace
from overlaptrace import InputError
from overlaptrace.model.settings import Settings
from overlaptrace.parsers.nsight.sqlite_export import read_sqlite
from overlaptrace.parsers.reader import ReadOptions
from tests.traces import ALL_GATHER, GEMM, SEND_RECV, codes

PLACE = "deviceId, streamId, correlationId, globalPid"
SCHEMA = f"""
    PRAGMA synchronous = OFF;
    CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value);
    CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, {PLACE}, demangledName, shortName,
        gridX, gridY, gridZ, blockX, blockY, blockZ);
    CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY (start, end, {PLACE}, bytes, copyKind);
    CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
    CREATE TABLE NVTX_EVENTS (start, end, eventType, text, textId, globalTid, domainId, jsonText);
    CREATE TABLE CUPTI_ACTIVITY_KIND_SYNCHRONIZATION (start, end, {PLACE}, syncType, eventId);
    CREATE TABLE CUPTI_ACTIVITY_KIND_CUDA_EVENT ({PLACE}, eventId);
    CREATE TABLE META_DATA_CAPTURE (name, value);
"""
NO_ID = 2**32 - 1


class Export:
    def __init__(self, path):
        self.path = path
        self.database = sqlite3.connect(path)
        self.database.executescript(SCHEMA)
        self.launched = {}

    def add(self, table, *values):
        marks = ",".join("?" * len(values))
        return self.database.execute(f"INSERT INTO {table} VALUES ({marks})", values).lastrowid

    def call(self, name, start, *, pid=100, thread=None):
        """Adds a call that lasts 1 ns, and returns its correlation id and its process."""
        correlation = self.launched[pid] = self.launched.get(pid, 0) + 1
        process = (1 << 48) + (pid << 24)
        row = (process + (thread or pid), correlation, self.add("StringIds", None, name))
        self.add("CUPTI_ACTIVITY_KIND_RUNTIME", start, start + 1, *row)
        return correlation, process

    def kernel(self, name, start, end, launch, *, pid=100, device=0, stream=7):
        place = (device, stream, *self.call("cudaLaunchKernel_v7000", launch, pid=pid))
        names = (self.add("StringIds", None, text) for text in (name, "Kernel2"))
        self.add("CUPTI_ACTIVITY_KIND_KERNEL", start, end, *place, *names, 4, 2, 1, 32, 1, 1)
        return self

    def record(self, start, stream, event, **caller):
        call = self.call("cudaEventRecord_v3020", start, **caller)
        self.add("CUPTI_ACTIVITY_KIND_CUDA_EVENT", 0, stream, *call, event)
        return self

    def sync(self, name, start, sync_type, stream=NO_ID, event=NO_ID, **caller):
        place = (0, stream, *self.call(name, start, **caller))
        self.add("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", start, start + 1, *place, sync_type, event)
        return self

    def range(self, name, start, end, payload=None, pid=100):
        thread = (1 << 48) + (pid << 24) + pid
        text = json.dumps(payload) if payload else None
        self.add("NVTX_EVENTS", start, end, 59, name, None, thread, 0, text)
        return self

    def save(self):
        self.database.commit()
        self.database.close()
        return self.path

    def read(self):
        return read(self.save())


def read(path):
    return read_sqlite(path, ReadOptions(shown=path, limits=Settings().limits))


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path / "a b?#%.sqlite")


def test_each_process_has_its_own_launches_steps_and_labels(export):
    for pid, device, step in ((200, 0, 4), (100, 1, 5)):
        export.range(f"ProfilerStep#{step}", pid, pid + 9, pid=pid)
        export.range(f"forward {pid}", pid, pid + 5, pid=pid)
        export.range("aten::mm, op_id = 3", pid, pid + 3, pid=pid)
        export.kernel(GEMM, 500, 600, pid + 1, pid=pid, device=device)
    rows = overlaptrace.load(export.save()).intervals
    assert rows.select("rank", "launch_ns", "step", "label", "grid").rows() == [
        (0, 201, 4, "forward 200", 8),
        (1, 101, 5, "forward 100", 8),
    ]


def test_nccl_payloads(export):
    group = {"NCCL communicator ID": 2**63 + 5}
    export.range("ncclCommInitRankConfig", 0, 1, {**group, "No. of ranks": 4, "Rank": 3})
    export.range("ncclAllGather", 10, 20, {**group, "Message size [bytes]": 100})
    for start, name in enumerate(("ncclSend", "ncclRecv", "ncclSend", "ncclRecv"), 30):
        export.range(name, start, start + 1, {**group, "Message size [bytes]": 7})
    export.range("ncclGroupEnd", 40, 50).kernel(ALL_GATHER, 60, 70, 15).kernel(
        SEND_RECV, 70, 80, 45
    )
    rows = overlaptrace.load(export.save()).intervals
    assert rows.select("rank", "collective", "bytes", "group", "label").rows() == [
        (3, "all_gather", 400, str(2**63 + 5), None),
        (3, "send_recv", 14, str(2**63 + 5), None),
    ]


def test_rank_from_the_environment_which_is_not_kept(export):
    for value in ('RANK="5"', 'WORLD_SIZE="8"', 'TOKEN="hunter2"'):
        export.add("META_DATA_CAPTURE", "PROCESS_0:ENVIRONMENT_VARIABLE", value)
    analysis = overlaptrace.analyze(export.kernel(GEMM, 5, 9, 1).save())
    assert (analysis.ranks[0].rank, analysis.source.world_size) == (5, 8)
    assert "hunter2" not in repr(analysis)


def test_only_the_marked_window_and_processes_count(export):
    export.range("overlaptrace:capture rank=2 world_size=4", 100, 200)
    export.kernel(GEMM, 110, 120, 50).kernel(GEMM, 300, 330, 150).kernel(GEMM, 0, 900, 150, pid=7)
    assert [(r.rank, r.compute_ns) for r in overlaptrace.analyze(export.save()).ranks] == [(2, 30)]


def test_a_peer_copy_and_an_open_step(export):
    export.add("CUPTI_ACTIVITY_KIND_MEMCPY", 0, 50, 0, 9, 77, 100 << 24, 4096, 10)
    analysis = overlaptrace.analyze(
        export.range("ProfilerStep#1", 0, None).kernel(GEMM, 20, 90, 1).save()
    )
    assert (analysis.summary.hidden_ns, analysis.summary.comm_bytes) == (30, 4096)
    assert "cut_off" in codes(analysis)


def test_an_open_step_of_the_users_own_marker(export):
    path = export.range("iteration 1", 0, None).kernel(GEMM, 20, 90, 1).save()
    assert "cut_off" in codes(overlaptrace.analyze(path, step_marker="^iteration"))
    assert "cut_off" not in codes(overlaptrace.analyze(path))


def test_a_process_whose_work_is_all_in_graphs_is_reported(export):
    export.database.execute(f"CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE (start, end, {PLACE})")
    export.add("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", 0, 500, 1, 7, 1, 200 << 24)
    assert "opaque_graphs" in codes(overlaptrace.analyze(export.kernel(GEMM, 5, 9, 1).save()))


def test_a_helper_process_beside_all_ranks_is_passed_over(export):
    for rank in range(2):
        export.range("ncclCommInitRank", 0, 1, {"No. of ranks": 2, "Rank": rank}, pid=100 + rank)
        export.kernel(ALL_GATHER, 5, 9, 2, pid=100 + rank, device=rank)
    analysis = overlaptrace.analyze(export.kernel(GEMM, 5, 9, 2, pid=300).save())
    assert [entry.comm_ns for entry in analysis.ranks] == [4, 4]
    assert "process 300" in analysis.warnings[0].message


def test_a_report_and_its_exports_are_one_capture(tmp_path):
    Export(tmp_path / "job.sqlite").kernel(GEMM, 0, 10, 0).save()
    (tmp_path / "job.nsys-rep").write_text("NVIDIA Tegra Profiler Report")
    (tmp_path / "job_cuda_gpu_trace.csv").write_text(
        "Start (ns),Duration (ns),Strm,Name\n0,9,7,k\n"
    )
    assert [entry.compute_ns for entry in overlaptrace.analyze(tmp_path).ranks] == [10]


def test_unrelated_and_corrupt_databases_are_refused_by_name(export, tmp_path):
    other = sqlite3.connect(tmp_path / "other.db")
    other.execute(
        "CREATE VIEW NVTX_EVENTS AS "
        "WITH endless(x) AS (SELECT 1 UNION ALL SELECT x FROM endless) SELECT x FROM endless"
    )
    other.close()
    (tmp_path / "cut.sqlite").write_bytes(export.kernel(GEMM, 0, 1, 0).save().read_bytes()[:6000])
    for name in ("other.db", "cut.sqlite"):
        with pytest.raises(InputError, match=name):
            overlaptrace.analyze(tmp_path / name)


@pytest.fixture(scope="module")
def sound_export(tmp_path_factory):
    export = Export(tmp_path_factory.mktemp("export") / "sound.sqlite").range(
        "ProfilerStep#1", 0, 90
    )
    export.range("ncclAllGather", 10, 20, {"Message size [bytes]": 100})
    export.record(3, 7, event=5).sync("cudaStreamWaitEvent", 4, 2, stream=9, event=5)
    return (
        export.kernel(ALL_GATHER, 60, 70, 15, stream=9).kernel(GEMM, 65, 80, 30).save().read_bytes()
    )


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data())
def test_a_mutated_export_gives_figures_or_a_refusal(tmp_path, sound_export, data):
    content = bytearray(sound_export)
    used = [at for at, byte in enumerate(content) if byte]
    for at in data.draw(st.lists(st.sampled_from(used), min_size=1, max_size=3)):
        content[at] = data.draw(st.integers(0, 255))
    (tmp_path / "x.sqlite").write_bytes(content)
    try:
        summary = overlaptrace.explain(
            tmp_path / "x.sqlite", settings=Settings(cache=False)
        ).summary
    except InputError as error:
        assert "x.sqlite" in str(error)  # noqa: PT017 - a refusal is one of two right outcomes
    else:
        assert 0 <= summary.hidden_ns <= summary.comm_ns


@pytest.mark.slow
def test_a_real_report_is_exported_elsewhere_and_only_once(nsys, tmp_path):
    script = "import nvtx\nwith nvtx.annotate('comm:send bytes=64'): pass"
    options = ["--trace=nvtx", "--sample=none", "--cpuctxsw=none", f"--output={tmp_path}/job"]
    subprocess.run([nsys, "profile", *options, sys.executable, "-c", script], check=True)
    analysis = overlaptrace.analyze(tmp_path, settings=Settings(nsys=nsys))
    assert analysis.summary.comm_bytes == 64
    assert [path.name for path in tmp_path.iterdir()] == ["job.nsys-rep"]
    assert overlaptrace.analyze(tmp_path, settings=Settings(nsys="/no/such/nsys")) == analysis
    with pytest.raises(InputError, match=r"job\.nsys-rep.*needs Nsight Systems"):
        overlaptrace.analyze(tmp_path, settings=Settings(nsys="/no/such/nsys", cache=False))
