"""A user's script for `record`: `job.py STEPS [HABIT]...`."""

import multiprocessing
import os
import signal
import sys
import threading
import time

import nvtx
import psutil
import torch
import torch.distributed as dist


def starve_other_threads():
    """As on a busy machine, gloo's threads run only while the main one sleeps."""
    cores = sorted(os.sched_getaffinity(0))
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, [cores[dist.get_rank() % len(cores)]])
        if thread.id != os.getpid():
            os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(10)


def train(steps, habits):
    if "distributed" in habits:
        rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
        dist.init_process_group("gloo", rank=rank, world_size=2)
    weights = [torch.zeros(4, requires_grad=True) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in weights]
    if "starves" in habits:
        starve_other_threads()
    for step in range(steps):
        with nvtx.annotate("compute:gemm"):
            (weights[0] @ weights[1]).backward()
        if dist.is_initialized():
            with nvtx.annotate("comm:all_reduce bytes=16 group_size=2"):
                dist.all_reduce(weights[0].grad)
        for optimizer in optimizers:
            optimizer.step()
        if "dies" in habits and step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def serve():
    """Work on several threads and none on the main one, until Ctrl-C."""

    def work():
        while not stop.is_set():
            torch.ones(64, 64) @ torch.ones(64, 64)
            time.sleep(0.001)

    stop = threading.Event()
    for _ in range(2):
        threading.Thread(target=work).start()
    try:
        while True:
            time.sleep(0.1)
    except KeyboardInterrupt:
        stop.set()


def main(steps, habits):
    print("out", sys.stdin.read() if "reads" in habits else "", end="")
    print("err", file=sys.stderr)
    if "serves" in habits:
        serve()
    elif "profiles" in habits:
        with torch.profiler.profile() as profile:
            train(steps, habits)
        assert profile.events()
    elif "captures" in habits:
        import overlaptrace

        with overlaptrace.capture("ignored") as capture:
            for _ in range(steps):
                train(2, ())
                capture.step()
    elif "forks" in habits:
        child = multiprocessing.get_context("fork").Process(target=train, args=(steps, ()))
        child.start()
        child.join()
    elif steps:
        train(steps, habits)
    sys.exit(7 if "fails" in habits else 0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
