"""What holds up a training job's host: the collector, the allocator, gloo, and the user's code."""

from dataclasses import dataclass

from tests.simulator.host import Group
from tests.simulator.machine import Machine

_SEGMENTS = 6
# The profiler's own record of a collection is a Python event. Any other is a user's range.
_GC_CATEGORIES = {"Python GC": "python_function"}


@dataclass(frozen=True, kw_only=True)
class Stalls(Machine):
    stall_layer: int = 0
    """The layer before whose forward pass a collection or an allocator's retry strikes."""
    gc_ms: float = 0.0
    """A garbage collection on one rank, the next one in each step."""
    gc_range: str = "Python GC"
    allocator: str | None = None
    """How the allocator loses its cache in each step: by a "retry" after a cudaMalloc that failed,
    or by "empty_cache" after the step. The layers that follow allocate it anew."""
    segment_us: float = 500.0
    """What cudaFree or cudaMalloc takes for one segment."""
    gloo_ms: float = 0.0
    """An all-reduce of a CPU tensor over gloo, after the step."""
    gloo_async: bool = False
    """Waits for it only a step later."""
    chore_ms: float = 0.0
    """Python work after the step."""
    chore_range: str | None = None


class Staller:
    """Stalls one rank's host."""

    def __init__(self, job, host):
        self._job, self._host = job, host
        self._segments_missing, self._reducing = 0, None
        self._gloo = Group("99", "undefined", host.world.ranks, backend="cpu:gloo,cuda:gloo")
        if job.gloo_ms:
            host.groups.append(self._gloo)

    def before_layer(self, layer):
        job, host = self._job, self._host
        if layer == job.stall_layer:
            if job.gc_ms and host.rank == len(host.steps) % job.ranks:
                category = _GC_CATEGORIES.get(job.gc_range, "user_annotation")
                with host.range(job.gc_range, category=category):
                    host.work(1000 * job.gc_ms)
            if job.allocator == "retry":
                with host.op("aten::empty"):
                    host.malloc(job.segment_us / 5)
                    self._release_cache()
                    self._allocate()
        for _ in range(min(2, self._segments_missing)):
            with host.op("aten::empty"):
                self._allocate()

    def after_step(self):
        job, host = self._job, self._host
        if job.allocator == "empty_cache":
            self._release_cache()
        if job.gloo_ms:
            self._reduce_on_host()
        if job.chore_ms:
            with host.range(job.chore_range):
                host.work(1000 * job.chore_ms)

    def _release_cache(self):
        for _ in range(_SEGMENTS):
            self._host.work(3)
            self._host.free(self._job.segment_us)
        self._segments_missing = _SEGMENTS

    def _allocate(self):
        self._host.work(3)
        self._host.malloc(self._job.segment_us)
        self._segments_missing -= 1

    def _reduce_on_host(self):
        job, host = self._job, self._host
        if self._reducing is not None:
            host.join(self._reducing)
        with host.op("c10d::allreduce_"):
            host.work(25)
            shapes = {"Input type": ["float"], "Input Dims": [[1 << 20]]}
            work = host.hand_over("gloo:all_reduce", self._gloo, 1000 * job.gloo_ms, shapes)
            host.work(10)
        if job.gloo_async:
            self._reducing = work
        else:
            host.join(work)
