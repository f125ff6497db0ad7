"""Tries the part of `record` that runs inside a job. Unlike the command, it needs only torch."""

import gzip
import json
import tempfile
from pathlib import Path

from gpu_check.cases import CAPTURED_STEPS
from gpu_check.commands import job_ranks
from gpu_check.results import CheckError
from gpu_check.session import Session
from overlaptrace.profiling import in_job
from overlaptrace.profiling.in_job.plan import SCRATCH_VARIABLE, CapturePlan
from overlaptrace.profiling.in_job.report import REPORT_SUFFIX, UNATTACHED_FILE


def record_in_job(session: Session) -> str:
    """Attach the recorder to a DDP job as `record` does, and keep the traces that it saves."""
    ranks = job_ranks(session)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        scratch = Path(folder)
        CapturePlan(skip=3, steps=CAPTURED_STEPS).write(scratch)
        startup = Path(in_job.__file__).parent / "startup"
        variables = {SCRATCH_VARIABLE: folder, "PYTHONPATH": str(startup)}
        session.run_job("ddp", ranks=ranks, variables=variables)
        traces = saved_traces(scratch, ranks)
        target = session.traces / "recorder"
        target.mkdir(parents=True)
        for trace in traces:
            (target / f"{trace.name}.gz").write_bytes(gzip.compress(trace.read_bytes()))
    return f"DDP captured from inside the job, ranks: {ranks}"


def saved_traces(scratch: Path, ranks: int) -> list[Path]:
    """One trace for each rank, or CheckError with the recorder's own reason."""
    if (scratch / UNATTACHED_FILE).exists():
        raise CheckError(f"the recorder did not load in {(scratch / UNATTACHED_FILE).read_text()}")
    reports = [
        json.loads(path.read_text().splitlines()[-1]) for path in scratch.glob(f"*{REPORT_SUFFIX}")
    ]
    for report in reports:
        if report["problem"]:
            raise CheckError(f"rank {report['rank']}: {report['problem']}")
    traces = [scratch / name for report in reports for name in report["files"]]
    if len(traces) != ranks:
        raise CheckError(f"{len(traces)} of {ranks} ranks saved a trace")
    return traces
