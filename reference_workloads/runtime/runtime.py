"""One rank's streams, process groups and link, with their lifetime."""

import ctypes
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Self, TypeVar

import torch
import torch.distributed as dist

from reference_workloads.runtime.collectives import Communicator
from reference_workloads.runtime.cpu_stream import CpuStream, Failure
from reference_workloads.runtime.cuda_stream import CudaStream
from reference_workloads.runtime.link import Link
from reference_workloads.runtime.streams import Stream

T = TypeVar("T")

# By default a host that is busy enqueuing keeps the GIL from the streams for 5 ms at a time.
_SWITCH_INTERVAL = 1e-4

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


class Runtime:
    """Use in a `with` block. `link_rate` is in bytes per second, and a GPU ignores it."""

    def __init__(self, device: torch.device, link_rate: float | None = None) -> None:
        self.device = device
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0
        self.world_size: int = dist.get_world_size() if dist.is_initialized() else 1
        self._on_cpu = device.type == "cpu"
        self.is_emulated = "OVERLAPTRACE_EMULATE" in os.environ
        """Whether this process stands for every rank. Its groups then take a link's time."""
        has_link = self._on_cpu and not self.is_emulated
        self._link = Link(link_rate) if has_link and link_rate is not None else None
        self._failure = Failure()
        self._streams: list[Stream] = []
        self._communicators: list[Communicator] = []
        self._resources = ExitStack()
        if self._on_cpu:
            self._resources.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_INTERVAL)
            _reuse_freed_memory()
            self.stream("compute")
        else:
            current = torch.cuda.current_stream(device)
            self._streams.append(CudaStream("compute", self.rank, False, device, current))

    @property
    def main(self) -> Stream:
        """The compute stream. On CUDA it is the stream that was current at the start."""
        return self._streams[0]

    def stream(self, name: str, *, high_priority: bool = False) -> Stream:
        """A new side stream."""
        if any(stream.name == name for stream in self._streams):
            raise ValueError(f"there is already a stream named {name!r}")
        if self._on_cpu:
            self._streams.append(CpuStream(name, self.rank, high_priority, self._failure))
        else:
            self._streams.append(CudaStream(name, self.rank, high_priority, self.device))
        return self._streams[-1]

    def communicator(
        self, stream: Stream, groups: Sequence[Sequence[int]] | None = None
    ) -> Communicator:
        """Collectives on `stream`, among all ranks or within this rank's one of `groups`.

        Each has a process group of its own, because two threads that share a gloo group swap
        data silently. All ranks must make the same calls in the same order, though they may
        name different streams, as a sender and its receiver do.
        """
        everyone = list(range(self.world_size))
        partition = [sorted(ranks) for ranks in groups or [everyone]]
        if sorted(rank for ranks in partition for rank in ranks) != everyone:
            raise ValueError(f"{partition} must hold each of the {self.world_size} ranks once")
        options = None
        if stream.high_priority and not self._on_cpu:
            options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        group, _ = dist.new_subgroups_by_enumeration(partition, pg_options=options)
        if not self._on_cpu:
            # NCCL needs every member in a group's first call, which a lone send would not have.
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        name = f"g{len(self._communicators)}.r{dist.get_global_rank(group, 0)}"
        self._communicators.append(
            Communicator(stream, group, name, self._link, is_emulated=self.is_emulated)
        )
        return self._communicators[-1]

    def keep(self, resource: AbstractContextManager[T]) -> T:
        """Enter `resource` now, and leave it once the streams have finished."""
        return self._resources.enter_context(resource)

    def join(self) -> None:
        """Make all work enqueued so far safe for the host's own tensor operations to use.

        On a CPU that blocks the host. On CUDA the compute stream waits and the host carries on.
        """
        for stream in self._streams:
            if self._on_cpu:
                stream.synchronize()
            elif stream is not self.main:
                self.main.wait_stream(stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._resources:
            try:
                if error is None:
                    self._finish()
            except BaseException as late:
                error = late
                raise
            finally:
                if error is not None:
                    # Peers may never arrive, so drop the queues and leave the groups alone.
                    self._failure.report(error)
                for stream in self._streams:
                    stream.close()

    def _finish(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        if self._communicators and self._on_cpu:
            dist.barrier()  # Closing a gloo group breaks a peer that is still reading from it.
        for communicator in self._communicators:
            dist.destroy_process_group(communicator.group)


def _reuse_freed_memory() -> None:
    """Keep freed tensors in the process, as the CUDA allocator does. It cannot be undone.

    glibc otherwise returns them to the kernel, and the page faults make op times erratic.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_TOP_PAD, 64 * 2**20)
