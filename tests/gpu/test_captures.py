"""Every way to capture a job gives traces of every rank, which the commands then read."""

import gzip
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

import overlaptrace
from overlaptrace.profiling.in_job import attach
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.report import REPORT_SUFFIX
from tests.conftest import ROOT
from tests.gpu import ddp
from tests.gpu.capture import capture, categories_in
from tests.traces import cli_process
from tests.workloads.cases import CASES
from tests.workloads.outcomes import build
from tests.workloads.ranks import run_on_new_ranks

SKIP, STEPS = 3, 4


def job_ranks(request):
    """Two, or one where NCCL has failed: that still tries the profiler."""
    return 1 if request.getfixturevalue("nccl_failure") else 2


def _train_under_the_recorder(device, scratch):
    attach.attach(scratch)
    ddp.train(device)


def with_the_recorder(request, folder):
    """The part of `record` that runs inside a job. Unlike the command, it needs only torch."""
    device, ranks = request.getfixturevalue("device"), job_ranks(request)
    with tempfile.TemporaryDirectory() as scratch:
        CapturePlan(skip=SKIP, steps=STEPS).write(Path(scratch))
        run_on_new_ranks(_train_under_the_recorder, ranks, scratch, device=device)
        files = Path(scratch).glob(f"*{REPORT_SUFFIX}")
        reports = [json.loads(path.read_text().splitlines()[-1]) for path in files]
        assert [(each["outcome"], each["problem"]) for each in reports] == [("saved", None)] * ranks
        folder.mkdir(parents=True)
        for trace in (Path(name) for report in reports for name in report["files"]):
            (folder / f"{trace.name}.gz").write_bytes(gzip.compress(trace.read_bytes()))


def with_record(profiler, request, folder):
    device = request.getfixturevalue("device")
    request.getfixturevalue("installed")
    if profiler == "nsight":
        request.getfixturevalue("nsys")
    options = [f"--out={folder}", f"--profiler={profiler}", f"--skip={SKIP}", f"--steps={STEPS}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={job_ranks(request)}"]
    job = [*torchrun, "-m", ddp.__name__, device]
    done = cli_process("record", *options, "--repeats=1", "--", *job, cwd=ROOT, timeout=180)
    assert done.returncode == 0, done.stderr


def _capture_a_workload(device, folder):
    (case,) = CASES["mtp-1f1b"]
    with build(case, "reordered", device) as step:
        step()
        dist.barrier()
        capture(device, step, STEPS, folder)
        dist.barrier()


def of_a_workload(request, folder):
    """A small `mtp-1f1b`: a trace in which compute waits for communication."""
    if job_ranks(request) == 1:
        pytest.skip("NCCL does not work here; see test_collectives")
    run_on_new_ranks(_capture_a_workload, 2, folder, device=request.getfixturevalue("device"))


CAPTURES = {
    "recorder": with_the_recorder,
    "record-torch": partial(with_record, "torch"),
    "record-nsight": partial(with_record, "nsight"),
    "trace-mtp-1f1b": of_a_workload,
}


@pytest.fixture(scope="module", params=CAPTURES)
def traces(request, capture_once):
    return capture_once(request.param, partial(CAPTURES[request.param], request))


def test_every_rank_is_captured(traces, device, request):
    files = sorted(traces.rglob("rank*"))
    if files[0].suffix == ".nsys-rep":  # One report for the node, and its export.
        assert [path.suffix for path in files] == [".nsys-rep", ".sqlite"]
    else:
        assert len(files) == job_ranks(request)
    for path in traces.glob("*.gz"):
        work = "kernel" if device == "cuda" else "cpu_op"
        assert categories_in(path)[work], "the job's output may say why CUPTI did not start"


def test_the_commands_read_the_capture(traces, installed, note):
    trace = overlaptrace.load(traces)
    explanation = overlaptrace.explain(trace)
    summary = explanation.summary
    assert (summary.ranks, summary.steps) == (explanation.source.world_size or 1, STEPS)
    assert summary.compute_ns > 0
    assert summary.comm_ns > 0 or summary.ranks == 1
    overlap = "none" if summary.overlap_pct is None else f"{summary.overlap_pct:.0f} %"
    note(f"overlap {overlap}, findings: {len(explanation.findings)}")
    # Ranks that take turns on one device stall each other, and `predict` may rightly refuse that.
    if trace.intervals["device"].drop_nulls().n_unique() == summary.ranks:
        note(f"replay off by {overlaptrace.predict(trace).fit.step_error_pct:+.1f} %")
    else:
        note(overlaptrace.api.load_simulation(trace).refusal or "it replays")
