"""A tiny workload whose variants also fail in every way that a rank can.

Only its ranks import torch, so that they can be given the stand-in.
"""

import ctypes
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path


def marked(name):
    import nvtx
    import torch

    if os.environ["OVERLAPTRACE_PROFILER"] == "nsight":
        return nvtx.annotate(name)
    return torch.profiler.record_function(name)


def fall_asleep(log):
    Path(log).with_suffix(".asleep").touch()
    time.sleep(600)


def misbehave(fault, log):
    if fault == "raise":
        raise ArithmeticError("the toy broke")
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit":
        os._exit(0)
    if fault == "profiles":
        import torch

        with torch.profiler.profile():
            torch.ones(1)
    if fault == "breaks the profiler":
        import torch

        torch.profiler.profile.export_chrome_trace = lambda profile, path: None
    if fault == "hang":
        fall_asleep(log)


class Toy:
    summary = "An all-reduce and a matrix product."
    variants = {"twice": "Two all-reduces.", "once": "One all-reduce."}
    baseline = "once"
    setting_help = {"size": "Rows of the matrix."}

    def defaults(self, device):
        size = 16 if device == "cpu" else 1024
        return {"size": size, "fault": "", "faulty_variant": "once", "log": ""}

    def check(self, variant, settings, ranks, device):
        if settings["size"] < 1:
            raise ValueError("size must be at least 1")

    def notes(self, device):
        return [f"A toy on {device}."]

    @contextmanager
    def build(self, variant, settings, device, link_rate):
        import torch
        import torch.distributed as dist

        matrix = torch.zeros(settings["size"], settings["size"], device=device)
        faulty = dist.get_rank() == 1 and variant == settings["faulty_variant"]
        if settings["log"]:
            child = subprocess.Popen(["sleep", "600"])
            with Path(settings["log"]).open("a") as log:
                log.write(f"{variant} {dist.get_rank()} {os.getpid()} {child.pid}\n")
        print("built", variant)

        def step():
            if faulty:
                misbehave(settings["fault"], settings["log"])
            for _ in range(2 if variant == "twice" else 1):
                with marked(f"comm:all_reduce bytes={matrix.nbytes} group_size=2"):
                    dist.all_reduce(matrix)
            with marked("compute:gemm"):
                matrix @ matrix

        yield step


WORKLOAD = Toy()
