"""One rank of a workload: the module that `run` starts in a process of its own."""

import faulthandler
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from overlaptrace.profiling.in_job.guard.install import guard
from overlaptrace.profiling.in_job.plan import SCRATCH_VARIABLE, CapturePlan
from overlaptrace.profiling.in_job.recorder import ALSO_PROFILES_ITSELF, PROFILES_ITSELF, Recorder
from overlaptrace.profiling.in_job.report import append_report
from overlaptrace.profiling.workloads.failures import DONE, stacks_file
from overlaptrace.profiling.workloads.plan import SETUP_FILE, Setup
from overlaptrace.profiling.workloads.workload import Workload

# `run` judges a hang, and can say more about it than a timeout inside a collective.
_GROUP_TIMEOUT = timedelta(days=1)


def main() -> None:
    scratch, rank = Path(os.environ[SCRATCH_VARIABLE]), int(os.environ["RANK"])
    del os.environ["PYTHONSAFEPATH"]  # It was meant for this process, not for its children.
    output = os.open(scratch / f"{rank}.output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    stacks = stacks_file(scratch, rank).open("a")
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)

    setup = msgspec.json.decode((scratch / SETUP_FILE).read_bytes(), type=Setup)
    plan, local_rank = CapturePlan.read(scratch), int(os.environ["LOCAL_RANK"])
    device = torch.device("cpu")
    if setup.device == "cuda":
        device = torch.device("cuda", local_rank if setup.gpu is None else setup.gpu)
    elif plan.emulation is None:
        _keep_to_own_cores(local_rank)
    recorder = Recorder(
        plan,
        scratch,
        partial(append_report, scratch),
        barrier=partial(_barrier, device),
    )
    recorder.update(rank=rank, phase="importing the workload")
    with _reporting_errors(recorder):
        _run(setup, device, scratch, recorder)
    recorder.update(phase=DONE)


def _run(setup: Setup, device: torch.device, scratch: Path, recorder: Recorder) -> None:
    emulator = None
    if recorder.plan.emulation is not None:
        from overlaptrace.profiling.in_job.emulation.start import Emulator

        guard(str(scratch))
        emulator = Emulator(recorder.plan.emulation, recorder.note)
    workload = Workload(setup.workload)
    recorder.update(phase="joining the other ranks")
    _join(setup, device, scratch)
    recorder.update(phase="building the workload")
    built = workload.build(setup.variant, setup.settings, device, setup.link_rate)
    # An error is reported before the workload cleans up, which may wait for its peers.
    with built as step, _reporting_errors(recorder):
        if emulator is not None and (problem := emulator.problem()):
            raise RuntimeError(problem)
        _run_steps(step, recorder)
        recorder.update(phase="closing the workload")
    if dist.is_initialized():
        _barrier(device)  # Closing a gloo group breaks a peer that is still reading from it.
        dist.destroy_process_group()


def _run_steps(step: Callable[[], object], recorder: Recorder) -> None:
    plan = recorder.plan
    phases = [f"warm-up step {n + 1} of {plan.skip}" for n in range(plan.skip)]
    phases += [f"step {n + 1} of {plan.steps}" for n in range(plan.steps)]
    recorder.update(phase="starting the profiler")
    recorder.open(at_step_start=True)
    for number, phase in enumerate(phases, 1):
        _check(recorder)
        recorder.update(phase=phase)
        step()
        _check(recorder)
        if number == len(phases):
            recorder.update(phase="saving the trace")
        recorder.step()
    recorder.close()
    _check(recorder)


def _check(recorder: Recorder) -> None:
    """A user's job goes on without its capture, but a workload has no other purpose."""
    report = recorder.report
    if report.problem == PROFILES_ITSELF or ALSO_PROFILES_ITSELF in report.notices:
        raise RuntimeError(
            "the workload starts torch.profiler itself, and two profilers cannot run at once. "
            "Remove its own profiler: `run` records the steps."
        )
    if report.problem is not None:
        raise RuntimeError(report.problem)


@contextmanager
def _reporting_errors(recorder: Recorder) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # noqa: BLE001 - it is reported
        lines = traceback.TracebackException.from_exception(error)
        ours = str(Path(__file__).parent)
        theirs = [frame for frame in lines.stack if not frame.filename.startswith(ours)]
        lines.stack = traceback.StackSummary.from_list(theirs)
        recorder.update(error="".join(lines.format()).encode(errors="backslashreplace").decode())
        os._exit(1)  # An orderly exit could wait for ever on a thread inside a collective.


def _keep_to_own_cores(local_rank: int) -> None:
    """Left to the scheduler, two ranks' compute often shares one core while another idles."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_rank < ranks <= len(cores):
        os.sched_setaffinity(0, cores[local_rank::ranks])


def _join(setup: Setup, device: torch.device, scratch: Path) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store: Store
    if setup.store is None:
        store = FileStore(str(scratch / "rendezvous"), setup.world_size)
    else:
        client = TCPStore(setup.store.host, setup.store.port, is_master=False)
        store = PrefixStore(setup.store.prefix, client)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=int(os.environ["RANK"]),
        world_size=setup.world_size,
        timeout=_GROUP_TIMEOUT,
    )


def _barrier(device: torch.device) -> None:
    """Starts the ranks together, and keeps one's export from slowing another's last step."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)


if __name__ == "__main__":
    main()
