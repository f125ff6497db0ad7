"""`python -m gpu_check.jobs JOB DEVICE TRACES SCRATCH [ARGUMENT...]` runs one rank of a job."""

import faulthandler
import signal
import sys
from importlib import import_module
from pathlib import Path

from gpu_check.jobs.job import Job
from gpu_check.results import SUMMARY_PREFIX, CheckError

if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # The log then shows where a job hung.
    name, device, traces, scratch, *arguments = sys.argv[1:]
    try:
        job = Job(device, Path(traces), Path(scratch))
        summary = import_module(f"gpu_check.jobs.{name}").main(job, *arguments)
    except CheckError as error:
        sys.exit(f"\n{SUMMARY_PREFIX}{error}")
    print(f"\n{SUMMARY_PREFIX}{summary}")
