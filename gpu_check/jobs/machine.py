"""Describes the machine, as JSON, once a kernel has run on it."""

import json
import platform
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import torch

from gpu_check.jobs.job import Job


def main(job: Job) -> str:
    torch.ones(1, device=job.device).sum().item()
    parts = [f"torch {torch.__version__}"]
    parts += [f"Triton {found.version}" for found in distributions(name="triton")][:1]
    parts += [f"Python {platform.python_version()}"]
    parts += _first_line("commit", "git", "-C", str(Path(__file__).parent), "describe", "--always")
    gpus = torch.cuda.device_count() if job.on_gpu else 0
    if gpus:
        hardware = [f"{gpus} x {torch.cuda.get_device_name()}"]
        query = ["--query-gpu=driver_version", "--format=csv,noheader"]
        hardware += _first_line("driver", "nvidia-smi", *query)
        hardware += [f"CUDA {torch.version.cuda}"]
        hardware += [f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
    else:
        hardware = ["No GPU"]
    description = ", ".join([*hardware, *parts])
    return json.dumps({"description": description, "device": job.device.type, "gpus": gpus})


def _first_line(title: str, program: str, *arguments: str) -> list[str]:
    if shutil.which(program) is None:
        return []
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    return [] if done.returncode else [f"{title} {line}" for line in done.stdout.splitlines()[:1]]
