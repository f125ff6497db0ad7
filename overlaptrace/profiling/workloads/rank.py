"""One rank of one launch: `python -m overlaptrace.profiling.workloads.rank SCRATCH RANK`."""

import faulthandler
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from overlaptrace.profiling.in_job.profilers.base import Profiler, RankInfo, make_profiler
from overlaptrace.profiling.workloads.orders import Order, RankFiles, Status, lifeline
from overlaptrace.profiling.workloads.workload import Workload

if TYPE_CHECKING:
    import torch

    from overlaptrace.profiling.in_job.other_profiler import OtherProfiler

# The runner judges a hang, and can say more about it than a timeout inside a collective.
_GROUP_TIMEOUT = timedelta(days=1)


class _Reporter:
    def __init__(self, files: RankFiles) -> None:
        self._file = files.status.open("ab", buffering=0)
        self._phase = ""
        self._steps_done = 0

    def phase(self, phase: str, *, error: str | None = None, done: bool = False) -> None:
        self._phase = phase
        status = Status(
            pid=os.getpid(),
            time_ns=time.time_ns(),
            phase=phase,
            steps_done=self._steps_done,
            error=error,
            done=done,
        )
        self._file.write(msgspec.json.encode(status) + b"\n")

    def step(self, phase: str, run: Callable[[], object]) -> None:
        self.phase(phase)
        run()
        self._steps_done += 1

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            lines = traceback.TracebackException.from_exception(error)
            ours = str(Path(__file__).parent)
            theirs = [frame for frame in lines.stack if not frame.filename.startswith(ours)]
            lines.stack = traceback.StackSummary.from_list(theirs)
            text = "".join(lines.format()).encode(errors="backslashreplace").decode()
            self.phase(self._phase, error=text)
            raise


def main(scratch: Path, rank: int) -> None:
    files = RankFiles(scratch, rank)
    _end_with_the_runner(scratch)
    stacks = files.stacks.open("a")
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    reporter = _Reporter(files)
    try:
        with reporter.errors():
            _run(msgspec.json.decode(files.order.read_bytes(), type=Order), scratch, reporter)
    except BaseException:  # noqa: BLE001 - it has been reported
        os._exit(1)  # An orderly exit could wait for ever on a thread inside a collective.
    reporter.phase("exiting", done=True)


def _end_with_the_runner(scratch: Path) -> None:
    pipe = os.open(lifeline(scratch), os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(pipe, True)

    def watch() -> None:
        os.read(pipe, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _run(order: Order, scratch: Path, reporter: _Reporter) -> None:
    experiment = order.experiment
    if experiment.device == "cpu":
        _keep_to_own_cores(order.local_rank)
    reporter.phase("importing the workload")
    import torch.distributed as dist

    from overlaptrace.profiling.in_job.other_profiler import OtherProfiler

    other = OtherProfiler(_refuse_other_profiler)
    other.watch()
    workload = Workload(experiment.workload)
    reporter.phase("joining the other ranks")
    device = _join(order, scratch)
    profiler = _make_profiler(order, workload)
    reporter.phase("building the workload")
    built = workload.build(order.variant, experiment.settings, device, experiment.link_rate)
    # An error is reported before the workload cleans up, which may wait for its peers.
    with built as step, reporter.errors():
        _profile(order, profiler, other, device, step, reporter)
        reporter.phase("closing the workload")
    if dist.is_initialized():
        _meet(device)  # Closing a gloo group breaks a peer that is still reading from it.
        dist.destroy_process_group()


def _refuse_other_profiler() -> None:
    raise RuntimeError(
        "the workload starts torch.profiler itself, and two profilers cannot run at once. "
        "Remove its own profiler: `run` records the steps."
    )


def _keep_to_own_cores(local_rank: int) -> None:
    """Left to the scheduler, two ranks' compute often shares one core while another idles."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_rank < ranks <= len(cores):
        os.sched_setaffinity(0, cores[local_rank::ranks])


def _join(order: Order, scratch: Path) -> "torch.device":
    import torch
    import torch.distributed as dist
    from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

    world_size = order.experiment.world_size
    cuda = order.experiment.device == "cuda"
    device = torch.device("cuda", order.local_rank) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    store: Store
    if order.store is None:
        store = FileStore(str(scratch / "rendezvous"), world_size)
    else:
        client = TCPStore(order.store.host, order.store.port, is_master=False)
        store = PrefixStore(order.store.prefix, client)
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        store=store,
        rank=order.rank,
        world_size=world_size,
        timeout=_GROUP_TIMEOUT,
    )
    return device


def _make_profiler(order: Order, workload: Workload) -> Profiler:
    experiment = order.experiment
    cuda = experiment.device == "cuda"
    subject = RankInfo(
        order.rank,
        experiment.world_size,
        "nccl" if cuda else "gloo",
        cuda,
        # Only the workload's own ranges can show the time that its link holds a transfer.
        marks_transfers=workload.link_rate is not None,
    )
    return make_profiler(experiment.profiler, subject, Path(order.folder), experiment.nsys)


def _profile(
    order: Order,
    profiler: Profiler,
    other: "OtherProfiler",
    device: "torch.device",
    step: Callable[[], object],
    reporter: _Reporter,
) -> None:
    experiment = order.experiment
    warmup = [f"warm-up step {n + 1} of {experiment.warmup}" for n in range(experiment.warmup)]
    for phase in warmup[:-1]:
        reporter.step(phase, step)
    reporter.phase("starting the profiler")
    with other.own_calls():
        profiler.prepare()
    for phase in warmup[-1:]:
        reporter.step(phase, step)
    _meet(device)
    with other.own_calls():
        profiler.start()
    for number in range(experiment.steps):
        profiler.open_step(experiment.warmup + number)
        reporter.step(f"step {number + 1} of {experiment.steps}", step)
        profiler.close_step()
    reporter.phase("saving the trace")
    profiler.stop()
    _meet(device)  # Saving would take CPU time from a rank that is still in its last step.
    profiler.save()


def _meet(device: "torch.device") -> None:
    import torch
    import torch.distributed as dist

    if device.type == "cuda":
        torch.cuda.synchronize(device)
    dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
