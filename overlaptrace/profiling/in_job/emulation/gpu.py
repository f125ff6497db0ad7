"""A communicator on a GPU: a stream of stand-in kernels, with the semantics of torch's NCCL."""

import os
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from . import values
from .calls import Call, marked
from .kernel import Kernel, kernel_for, split_fills
from .work import Work

# NCCL leaves out channels that would get less than about this much of a message.
_CHANNEL_BYTES = 1 << 16
_MOST_CHANNELS = 64
_LIMITED = ("CTAS", "NCHANNELS")


@dataclass(frozen=True)
class Options:
    """The settings of NCCL that change how it shares the GPU with compute."""

    high_priority: bool
    fewest_channels: int
    most_channels: int

    @classmethod
    def of(cls, given: Any) -> "Options":
        """From a group's `ProcessGroupNCCL.Options`, if it has any, and NCCL's variables."""
        config = getattr(given, "config", None)

        def limits(end: str) -> list[int]:
            texts = (os.environ.get(f"NCCL_{end.upper()}_{name}", "") for name in _LIMITED)
            found = [int(text) for text in texts if text.isdecimal()]
            return [each for each in (*found, getattr(config, f"{end}_ctas", 0)) if each > 0]

        return cls(
            high_priority=getattr(given, "is_high_priority_stream", False)
            or os.environ.get("TORCH_NCCL_HIGH_PRIORITY") == "1",
            fewest_channels=max([1, *limits("min")]),
            most_channels=min([_MOST_CHANNELS, *limits("max")]),
        )

    def blocks(self, call: Call) -> int:
        channels = min(max(call.channels, self.fewest_channels), self.most_channels)
        return max(1, min(channels, call.size_bytes // _CHANNEL_BYTES))


class GpuWork(Work):
    """To wait for it makes the current stream wait. Only a barrier also blocks the host."""

    def __init__(self, call: Call, stream: torch.cuda.Stream, end: torch.cuda.Event) -> None:
        super().__init__(call.result)
        self._device, self._stream, self._end = call.device, stream, end
        self._is_barrier = call.collective == "barrier"
        self._held: list[Tensor] = []

    def hold(self, call: Call) -> None:
        """Keeps the call's memory from being reused until it has been waited for."""
        tensors = (each for fill in call.fills for each in (fill.source, fill.target))
        self._held = [tensor for tensor in tensors if tensor is not None]

    def wait(self, timeout: timedelta | None = None) -> bool:
        current = torch.cuda.current_stream(self._device)
        if current != self._stream:
            current.wait_event(self._end)
        if self._is_barrier:
            current.synchronize()
        self._held = []
        return True

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=[self._device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._result)
        return future

    def __del__(self) -> None:
        for tensor in self._held:
            tensor.record_stream(self._stream)


class GpuCommunicator:
    def __init__(self, device: torch.device, options: Options) -> None:
        self._device, self._options = device, options
        self._kernel: Kernel = kernel_for(device.index)
        self._stream = torch.cuda.Stream(device, priority=-1 if options.high_priority else 0)
        self._lock = threading.Lock()
        self._last: tuple[torch.cuda.Stream, torch.cuda.Event, int | None] | None = None
        """The stream and the end of the last call, and the CUDA graph that it was captured in."""

    def issue(self, call: Call, *, blocking: bool) -> Work:
        """Since torch 2.8 a blocking call runs on the current stream."""
        with self._lock, torch.cuda.device(self._device):
            current = torch.cuda.current_stream()
            stream = current if blocking else self._stream
            own, others = split_fills(call.fills)
            values.apply(others)
            if not blocking:
                stream.wait_stream(current)
            # Asked through torch first, which also gives a new thread the driver's context.
            is_captured = torch.cuda.is_current_stream_capturing()
            graph = self._kernel.capture_id(current.cuda_stream) if is_captured else None
            with marked(call.range_name):
                # A graph cannot wait for an event from outside it, nor the other way round.
                if self._last is not None and self._last[0] != stream and self._last[2] == graph:
                    stream.wait_event(self._last[1])
                blocks = self._options.blocks(call)
                self._kernel.launch(call.collective, own, call.time_ns, blocks, stream.cuda_stream)
            end = stream.record_event()
            self._last = stream, end, graph
        work = GpuWork(call, stream, end)
        if not blocking:
            work.hold(call)
        return work
