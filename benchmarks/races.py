"""Forces the two races that `record` settles by waiting, and counts how often it wins them.

    python benchmarks/races.py --tries 5

A wait can be too short on a busy machine, so these are measured here and not tested. Linux only.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil


def finish_with_late_gloo_threads() -> None:
    """A job in which, as on a busy machine, gloo's threads run only while the main one sleeps."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    weight = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    cores = sorted(os.sched_getaffinity(0))
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, [cores[dist.get_rank() % len(cores)]])
        if thread.id != os.getpid():
            os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(10)
    for _ in range(8):
        (weight @ weight).backward()
        dist.all_reduce(weight.grad)
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


def serve_beside_idle_twins() -> None:
    """An idle launcher of two ranks that serve for ever, each beside an idle twin of its rank."""
    import torch

    def serve(rank: int, works: bool) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        while works:
            with torch.profiler.record_function(f"request on rank {rank}"):
                torch.ones(512, 512) @ torch.ones(512, 512)
        time.sleep(600)

    for works in (True, False):
        for rank in range(2):
            multiprocessing.get_context("fork").Process(target=serve, args=(rank, works)).start()


def records(out: Path, options: str, launcher: str, job: str) -> bool:
    command = [sys.executable, "-m", "overlaptrace", "record", "--out", out, *options.split(), "--"]
    command += [sys.executable, *launcher.split(), __file__, "--job", job]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def exits_cleanly(out: Path) -> bool:
    torchrun = "-m torch.distributed.run --standalone --nproc-per-node 2"
    return records(out, "--skip 2 --steps 3 --ranks 1", torchrun, "late-threads")


def elects_the_workers(out: Path) -> bool:
    traces = {rank: out / f"launch-0/rank-{rank}.json" for rank in range(2)}
    return records(out, "--duration 1 --stop", "", "servers") and all(
        path.exists() and f"request on rank {rank}" in path.read_text()
        for rank, path in traces.items()
    )


JOBS = {"late-threads": finish_with_late_gloo_threads, "servers": serve_beside_idle_twins}
RACES = {
    "A late gloo thread does not abort a finished job": exits_cleanly,
    "Of five processes, the two that work record the time window": elects_the_workers,
}


@click.command(help=__doc__)
@click.option("--tries", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--job", type=click.Choice(list(JOBS)), hidden=True)
def main(tries: int, job: str | None) -> None:
    if job is not None:
        JOBS[job]()
        return
    lost = 0
    for title, wins in RACES.items():
        with tempfile.TemporaryDirectory() as folder:
            won = sum(wins(Path(folder, str(number))) for number in range(tries))
        click.echo(f"{title}: {won} of {tries}")
        lost += tries - won
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
