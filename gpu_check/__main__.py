"""`python -m gpu_check`: runs the checks, and prints their table."""

import argparse
import json
import math
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from gpu_check.checks import CHECKS, select
from gpu_check.report import Machine, Report
from gpu_check.session import TIME_LIMIT_S, Check, Session


def main(words: list[str] | None = None) -> int:
    """0 if nothing failed, 1 if something did, and 2 if the checks could not start."""
    deadline = time.monotonic() + TIME_LIMIT_S
    options = _parser().parse_args(words)
    try:
        checks = select(CHECKS, options.only)
        if options.out.exists() and any(options.out.iterdir()):
            raise ValueError(f"{options.out} is not empty; give a new folder with --out")
        if options.analyse:
            earlier = Report.load(options.analyse)
            checks = [check for check in checks if check.reads_traces_only]
        else:
            earlier = Report(_describe_machine("cpu" if options.rehearse else "cuda"), [])
        options.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    if earlier.machine.device == "cpu":  # The limits are made for a GPU machine's many cores.
        checks = [replace(check, limit_s=10 * check.limit_s) for check in checks]
        deadline = math.inf
    session = Session(
        out=options.out.resolve(),
        traces=(options.analyse or options.out).resolve() / "traces",
        device=earlier.machine.device,
        gpus=earlier.machine.gpus,
        torch_only=options.torch_only,
        deadline=deadline,
        results={result.name: result for result in earlier.results},
    )
    report, interrupted = earlier, False
    try:
        for check in checks:
            print(f"{check.name} ... ", end="", file=sys.stderr, flush=True)
            print(session.perform(check).status, file=sys.stderr)
            report = replace(report, results=list(session.results.values()))
            report.save(session.out)
    except KeyboardInterrupt:
        interrupted = True
        print("interrupted", file=sys.stderr)
    print(f"\n{report.markdown()}")
    print(f"The table, logs and traces are in {options.out}.", file=sys.stderr)
    if interrupted:
        return 130
    return 1 if any(result.is_failure for result in report.results) else 0


def _describe_machine(device: str) -> Machine:
    """Ask in another process, since a broken driver can crash or hang the one that asks."""
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        session = Session(Path(folder), Path(folder), device)
        # The first import of torch can be slow on a shared file system.
        probe = Check("machine", lambda session: session.run_job("machine"), limit_s=180)
        result = session.perform(probe)
    if result.is_failure:
        cause = result.detail.rpartition(" (see ")[0] or result.detail
        raise ValueError(
            f"no GPU can be used, so nothing was checked: {cause}\n"
            "`python -m gpu_check --rehearse` runs the checks on a CPU."
        )
    return Machine(**json.loads(result.detail))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gpu_check",
        description="Check overlaptrace's CUDA and NCCL paths on this machine, in under 8 minutes.",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S")),
        metavar="DIR",
        help="a new folder for the table, logs and traces (default: runs/gpu-check-TIME)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="run the checks whose names begin so, and those that they need; can be repeated",
    )
    parser.add_argument(
        "--torch-only", action="store_true", help="skip the checks that need more than torch"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--rehearse", action="store_true", help="run on a CPU, over gloo")
    where.add_argument(
        "--analyse",
        type=Path,
        metavar="DIR",
        help="read the traces of an earlier run, and complete its table; needs no GPU",
    )
    return parser


if __name__ == "__main__":
    # The jobs have sessions of their own, so only an orderly exit ends them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
