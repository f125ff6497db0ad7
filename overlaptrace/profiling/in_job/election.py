"""Decides which processes record a time window.

Without steps, nothing else tells a rank from a launcher, a front end or a data loader.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
import torch

from overlaptrace.profiling.in_job.identity import identify, in_process_group, launcher_rank
from overlaptrace.runs.folder import write_json

_ROUND_S = 0.3
_IDLE_S = 0.02


class Candidate(msgspec.Struct, frozen=True, order=True, kw_only=True):
    """The signs that a process does a rank's work, the strongest first."""

    in_process_group: bool = False
    cuda: bool = False
    has_rank: bool = False
    busy_s: float = 0
    pid: int = 0
    rank: int = 0


def wins(own: Candidate, candidates: Iterable[Candidate]) -> bool:
    """One process for each rank; one without a rank only where it is the likeliest of all."""
    return not any(
        other > own and (other.rank == own.rank or not own.has_rank) for other in candidates
    )


def is_elected(scratch: Path) -> bool:
    if "torch.distributed.run" in sys.modules and "TORCHELASTIC_RUN_ID" not in os.environ:
        return False  # This is torchrun itself.
    began = time.process_time()
    time.sleep(_ROUND_S)
    busy_s = time.process_time() - began
    if _is_a_helper(busy_s):
        return False
    subject = identify()
    own = Candidate(
        in_process_group=in_process_group(),
        cuda=subject.cuda,
        has_rank=in_process_group() or launcher_rank() is not None,
        busy_s=busy_s,
        pid=os.getpid(),
        rank=subject.rank,
    )
    try:
        write_json(scratch / f"{own.pid}.candidate", own)
        time.sleep(_ROUND_S)
        posted = [path.read_bytes() for path in scratch.glob("*.candidate")]
    except OSError:
        return False  # The job has outlived `record`.
    return wins(own, (msgspec.json.decode(each, type=Candidate) for each in posted))


def _is_a_helper(busy_s: float) -> bool:
    """A data loader's worker, or the idle parent of ranks that it has spawned."""
    if torch.utils.data.get_worker_info() is not None:
        return True
    is_idle = busy_s < _IDLE_S and not (in_process_group() or torch.cuda.is_initialized())
    has_spawned = any(not child.daemon for child in multiprocessing.active_children())
    return has_spawned and is_idle
