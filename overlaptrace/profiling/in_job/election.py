"""Decides which processes record a time window.

Without steps, nothing else tells a rank from a launcher, a front end or a data loader.
"""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path

import torch

from .identity import identify, in_process_group, launcher_rank

_ROUND_S = 0.3
_IDLE_S = 0.02


@dataclass(frozen=True, order=True)
class Candidate:
    """The signs that a process does a rank's work, the strongest first."""

    in_process_group: bool = False
    cuda: bool = False
    has_rank: bool = False
    busy_s: float = 0
    pid: int = 0
    rank: int = 0


def wins(own: Candidate, processes: Iterable[Candidate]) -> bool:
    """One process for each rank; one without a rank only where it is the likeliest of all."""
    return not any(
        other > own and (other.rank == own.rank or not own.has_rank) for other in processes
    )


def is_elected(scratch: Path) -> bool:
    if "torch.distributed.run" in sys.modules and "TORCHELASTIC_RUN_ID" not in os.environ:
        return False  # This is torchrun itself.
    began = time.process_time()
    time.sleep(_ROUND_S)
    busy_s = time.process_time() - began
    if _is_a_helper(busy_s):
        return False
    info = identify()
    own = Candidate(
        in_process_group=in_process_group(),
        cuda=info.cuda,
        has_rank=in_process_group() or launcher_rank() is not None,
        busy_s=busy_s,
        pid=os.getpid(),
        rank=info.rank,
    )
    try:
        with (scratch / "election").open("a") as file:
            file.write(json.dumps(astuple(own)) + "\n")
        time.sleep(_ROUND_S)
        posted = (scratch / "election").read_text().split("\n")[:-1]
    except OSError:
        return False  # The job has outlived `record`.
    return wins(own, (Candidate(*json.loads(each)) for each in posted))


def _is_a_helper(busy_s: float) -> bool:
    """A data loader's worker, or the idle parent of ranks that it has spawned."""
    if torch.utils.data.get_worker_info() is not None:
        return True
    is_idle = busy_s < _IDLE_S and not (in_process_group() or torch.cuda.is_initialized())
    has_spawned = any(not child.daemon for child in multiprocessing.active_children())
    return has_spawned and is_idle
