"""Stands in for CUDA and NCCL, so that CUDA branches run on a CPU under the race checker.

Tensors stay on the CPU and claim not to. Each operation and each transfer runs at once, in the
host's order, and is logged against the current stream. Autograd runs a backward on the current
stream too, where CUDA would take the forward's; in the workloads those are the same.
"""

import itertools
import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reference_workloads.moe_reduce_scatter.peer_memory import SharedMemory
from tests.workloads.cuda.races import RaceChecker, Timeline, latest

DEVICE = torch.device("cuda", 0)

_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_READ_ONLY_THE_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
# The schemas of c10d do not say what is written. It is the first argument of all but these.
_WRITE_NOTHING = {"send", "barrier"}


class Stream(Timeline):
    def __init__(self, cuda, name):
        super().__init__(name)
        self.cuda = cuda

    def record_event(self, event=None):
        event = event or self.cuda.event_type()
        event.record(self)
        return event

    def wait_event(self, event):
        self.follow(event.clock)

    def synchronize(self):
        self.cuda.checker.host.follow(self.clock)


class Event:
    cuda = None
    _ticks = itertools.count()

    def __init__(self, enable_timing=False):
        self.clock = {}

    def record(self, stream=None):
        self.clock, self._time = (stream or self.cuda.current).clock, next(self._ticks)

    def synchronize(self):
        self.cuda.checker.host.follow(self.clock)

    def elapsed_time(self, end):
        return end._time - self._time


class SimulatedCuda:
    """One rank's device."""

    def __init__(self):
        self.checker = RaceChecker()
        self.streams = []
        self.current = self.new_stream()
        self.event_type = type("Event", (Event,), {"cuda": self})
        self.in_host_memory = weakref.WeakSet()

    def new_stream(self, device=None, priority=0):
        self.streams.append(Stream(self, f"stream {len(self.streams)}"))
        return self.streams[-1]

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def synchronize(self, device=None):
        self.checker.host.follow(latest(*(stream.clock for stream in self.streams)))

    def copy_to_host(self, tensor, non_blocking=False):
        copy = tensor.clone()
        self.in_host_memory.add(copy.untyped_storage())
        if not non_blocking:
            self.current.synchronize()
        return copy

    def read_on_host(self, tensor):
        if tensor.untyped_storage() not in self.in_host_memory:
            tensor = self.copy_to_host(tensor)
        self.checker.launch(self.checker.host, "a read", [tensor], [])

    def on_nccl_stream(self, batch_isend_irecv):
        """A batch runs on its group's own stream, which the current one joins only in `wait`."""
        streams = {}

        def start(operations):
            group = operations[0].group
            own = streams[group] = streams.get(group) or self.new_stream()
            own.follow(self.current.clock)
            with self.stream(own):
                for work in batch_isend_irecv(operations):
                    work.wait()
            finished = own.clock
            return [SimpleNamespace(wait=lambda: self.current.follow(finished))]

        return start


class _PlaceOnCpu(TorchFunctionMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cpu or (function is torch.Tensor.to and args[1:] == ("cpu",)):
            return self._cuda.copy_to_host(args[0], **kwargs)
        if function in (torch.Tensor.tolist, torch.Tensor.item):
            self._cuda.read_on_host(args[0])
        return function(*map(_on_cpu, args), **{key: _on_cpu(kwargs[key]) for key in kwargs})


def _on_cpu(value):
    return torch.device("cpu") if isinstance(value, torch.device) else value


class _LogAccesses(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        checker, stream, name = self._cuda.checker, self._cuda.current, operator._opname
        if name in _ALLOCATE:
            checker.allocate(stream, name, [result])
        elif operator.namespace == "c10d":
            written = [] if name in _WRITE_NOTHING else _tensors(args[0])
            checker.launch(stream, name, _tensors(args), written)
        elif not (operator.is_view or name == "_unsafe_view"):
            arguments = operator._schema.arguments
            values = dict(zip((argument.name for argument in arguments), args, strict=False))
            values |= kwargs
            written = [values.get(argument.name) for argument in arguments if argument.is_write]
            read = [] if name in _READ_ONLY_THE_SHAPE else _tensors(values)
            checker.launch(stream, name, read, _tensors(written), _tensors(result))
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _rendezvous(own, group):
    memory = SharedMemory(len(own), group, timeout_s=60)
    handle = mock.NonCallableMock(spec=["get_buffer", "barrier"])
    handle.get_buffer = lambda rank, sizes, dtype: memory.buffers[rank]
    handle.barrier = lambda channel, timeout_ms: memory.barrier()
    weakref.finalize(handle, memory.close)
    return handle


@contextmanager
def simulated_cuda():
    """Within the block `DEVICE` can be used. Yields the race checker."""
    cuda = SimulatedCuda()
    properties = SimpleNamespace(uuid="one GPU", multi_processor_count=132)
    generator, device_context = torch.Generator, _device.DeviceContext

    class Generator(generator):
        def __new__(cls, device=None):
            return generator()

    class DeviceContext(device_context):
        def __init__(self, device):
            super().__init__("cpu")

    replacements = {
        torch: {"Generator": Generator},
        _device: {"DeviceContext": DeviceContext},
        torch.Tensor: {
            "is_cuda": True,
            "is_cpu": False,
            "record_stream": lambda tensor, stream: cuda.checker.record_stream(tensor, stream),
        },
        torch.cuda: {
            "Stream": cuda.new_stream,
            "Event": cuda.event_type,
            "stream": cuda.stream,
            "current_stream": lambda device=None: cuda.current,
            "synchronize": cuda.synchronize,
            "_sleep": lambda cycles: None,
            "device_count": lambda: 1,
            "get_device_properties": lambda device=None: properties,
            "can_device_access_peer": lambda device, peer: True,
        },
        dist: {
            "ProcessGroupNCCL": SimpleNamespace(Options=lambda is_high_priority_stream: None),
            "batch_isend_irecv": cuda.on_nccl_stream(dist.batch_isend_irecv),
        },
        symmetric: {"empty": torch.empty, "rendezvous": _rendezvous},
    }
    with ExitStack() as stack:
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, create=True, **attributes))
        stack.enter_context(_PlaceOnCpu(cuda))
        stack.enter_context(_LogAccesses(cuda))
        yield cuda.checker
