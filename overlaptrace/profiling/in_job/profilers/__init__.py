"""torch.profiler and Nsight Systems behind one interface."""

from pathlib import Path

from ..identity import RankInfo
from ..plan import CapturePlan
from .base import Profiler
from .nsight_profiler import NsightProfiler
from .torch_profiler import TorchProfiler

__all__ = ["Profiler", "make_profiler"]


def make_profiler(plan: CapturePlan, info: RankInfo, folder: Path) -> Profiler:
    """A profiler that writes its trace into `folder`."""
    return (NsightProfiler if plan.profiler == "nsight" else TorchProfiler)(plan, info, folder)
