"""One rank of a job: its device, its process group and its folders."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist

from gpu_check.results import CheckError

# Only the ratios of the jobs' stalls matter, so a rough figure will do.
_CYCLES_PER_SECOND = 1.5e9


class Job:
    def __init__(self, device_type: str, traces: Path, scratch: Path) -> None:
        self.rank, self.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.traces, self.scratch = traces, scratch
        self.device = torch.device("cpu")
        self._groups = count()
        gpus = _usable_gpus() if device_type == "cuda" else 0
        self.shares_gpu = 0 < gpus < self.ranks
        os.environ.update(network_variables(self.rank, self.shares_gpu))
        os.environ.setdefault("NCCL_DEBUG", "WARN")
        if gpus:
            self.device = torch.device("cuda", self.rank % gpus)
            torch.cuda.set_device(self.device)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @contextmanager
    def process_group(self, device: torch.device | None = None) -> Iterator[None]:
        """The default group, for the job's device or another. After an error it is left alone."""
        on_gpu = (device or self.device).type == "cuda"
        store = self.scratch / f"rendezvous-{next(self._groups)}"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method=f"file://{store}",
            rank=self.rank,
            world_size=self.ranks,
        )
        yield
        self.barrier(device)
        dist.destroy_process_group()

    def barrier(self, device: torch.device | None = None) -> None:
        """Wait for all ranks. NCCL's own barrier would guess the GPU from the rank."""
        token = torch.zeros(1, device=device or self.device)
        dist.all_reduce(token)
        token.item()

    def stall(self, seconds: float) -> None:
        """As a task, hold the stream for about `seconds`: on a GPU, with one thread's kernel."""
        if self.on_gpu:
            torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
        else:
            time.sleep(seconds)


def network_variables(rank: int, shares_gpu: bool) -> dict[str, str]:
    """All ranks are on this machine, which need have no network."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if shares_gpu:
        # NCCL refuses two ranks on one GPU only if it takes them to be on one host.
        variables |= {
            "NCCL_HOSTID": f"gpu-check-{rank}",
            "NCCL_NET": "Socket",
            "NCCL_IB_DISABLE": "1",
            "NCCL_NVLS_ENABLE": "0",
            "NCCL_MNNVL_ENABLE": "0",
        }
    return variables


def _usable_gpus() -> int:
    """Start CUDA: the count alone includes GPUs whose driver is too old for this torch."""
    if not torch.backends.cuda.is_built():
        raise CheckError(f"torch {torch.__version__} was built without CUDA")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise CheckError(" ".join(str(error).split())) from error
    return torch.cuda.device_count()
