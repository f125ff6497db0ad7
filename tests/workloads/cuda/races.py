"""Finds races and early reuse of memory among streams, by vector clocks.

A clock says, for each stream, how many of its operations are known to have finished. An access is
safe if its stream's clock covers every earlier access to the same bytes that conflicts with it.
"""

import weakref
from dataclasses import dataclass, field

import numpy as np


def latest(*clocks):
    streams = set().union(*clocks)
    return {stream: max(clock.get(stream, 0) for clock in clocks) for stream in streams}


@dataclass(eq=False)
class Timeline:
    """A stream, or the host. Its clock is replaced and never changed, so an event can share it."""

    name: str
    clock: dict = field(default_factory=dict)

    def follow(self, clock):
        self.clock = latest(self.clock, clock)

    def tick(self):
        self.clock = {**self.clock, self: self.clock.get(self, 0) + 1}


@dataclass
class Block:
    """One allocation. `accesses[stream, is_write]` holds each byte's last tick on that stream."""

    size: int
    owner: Timeline
    made_by: str
    recorded: set = field(default_factory=set)
    accesses: dict = field(default_factory=dict)


class RaceChecker:
    """Collects `races` and `reuses`, each as a set of sentences."""

    def __init__(self):
        self.host = Timeline("the host")
        self.races, self.reuses = set(), set()
        self._blocks = {}

    def launch(self, stream, operation, reads, writes, results=()):
        """One operation on `stream`. Any of `results` with a new storage is allocated by it."""
        stream.follow(self.host.clock)
        for tensor in (*reads, *writes):
            self._block(tensor, stream, "an operation that was not seen")
        fresh = [tensor for tensor in results if not self._is_known(tensor)]
        self.allocate(stream, operation, fresh)
        stream.tick()
        for tensor in reads:
            self._access(stream, operation, tensor, is_write=False)
        for tensor in (*writes, *fresh):
            self._access(stream, operation, tensor, is_write=True)

    def allocate(self, stream, operation, tensors):
        """The allocator hands out memory that earlier work on `stream` may still be using."""
        for tensor in tensors:
            block = self._block(tensor, stream, operation)
            block.accesses[stream, True] = np.full(block.size, stream.clock.get(stream, 0))

    def record_stream(self, tensor, stream):
        if self._is_known(tensor):
            self._blocks[id(tensor.untyped_storage())].recorded.add(stream)

    def _is_known(self, tensor):
        storage = tensor.untyped_storage()
        return id(storage) in self._blocks and self._blocks[id(storage)].size == storage.nbytes()

    def _block(self, tensor, stream, operation):
        storage = tensor.untyped_storage()
        if id(storage) not in self._blocks:
            weakref.finalize(storage, self._free, id(storage)).atexit = False
        if not self._is_known(tensor):
            self._blocks[id(storage)] = Block(storage.nbytes(), stream, operation)
        return self._blocks[id(storage)]

    def _access(self, stream, operation, tensor, is_write):
        if not tensor.numel():
            return
        block = self._blocks[id(tensor.untyped_storage())]
        for (other, wrote), ticks in block.accesses.items():
            conflicts = other is not stream and (is_write or wrote)
            if conflicts and _bytes_of(tensor, ticks).max() > stream.clock.get(other, 0):
                self.races.add(
                    f"{operation} on {stream.name} {'writes' if is_write else 'reads'} what "
                    f"{other.name} may still be {'writing' if wrote else 'reading'}"
                )
        if (stream, is_write) not in block.accesses:
            block.accesses[stream, is_write] = np.zeros(block.size, dtype=int)
        _bytes_of(tensor, block.accesses[stream, is_write])[...] = stream.clock[stream]

    def _free(self, key):
        """The owner may reuse the block once the streams given to `record_stream` get this far."""
        block = self._blocks.pop(key)
        safe = latest(*(stream.clock for stream in (self.host, block.owner, *block.recorded)))
        for (stream, _), ticks in block.accesses.items():
            if ticks.max(initial=0) > safe.get(stream, 0):
                self.reuses.add(
                    f"the result of {block.made_by} on {block.owner.name} is freed while "
                    f"{stream.name} may still be using it"
                )


def _bytes_of(tensor, ticks):
    """The view of `ticks` that stands for exactly the bytes of `tensor`."""
    size = tensor.element_size()
    strides = [stride * size * ticks.itemsize for stride in tensor.stride()]
    return np.lib.stride_tricks.as_strided(
        ticks[tensor.storage_offset() * size :], (*tensor.shape, size), (*strides, ticks.itemsize)
    )
