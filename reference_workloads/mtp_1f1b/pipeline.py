"""Interleaved 1F1B across pipeline stages: which chunks run together, and their transfers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from reference_workloads.mtp_1f1b.settings import Placement
from reference_workloads.runtime import Communicator, Event, Handle, Runtime, label


class Piece(NamedTuple):
    """One micro-batch on one of a stage's model chunks."""

    micro_batch: int
    chunk: int


class Slot(NamedTuple):
    """A forward and a backward that do not depend on each other."""

    forward: Piece | None
    backward: Piece | None


def slots(stage: int, stages: int, chunks: int, micro_batches: int) -> list[Slot]:
    """One stage's work in a step: forwards alone, then pairs, then backwards alone."""
    forwards = [
        Piece(micro_batch, chunk)
        for first in range(0, micro_batches, stages)
        for chunk in range(chunks)
        for micro_batch in range(first, min(first + stages, micro_batches))
    ]
    backwards = [Piece(micro_batch, chunks - 1 - chunk) for micro_batch, chunk in forwards]
    # One more than plain 1F1B needs, where the last stage's backward follows its own forward.
    warm_up = min(2 * (stages - stage - 1) + (chunks - 1) * stages + 1, len(forwards))
    idle = [None] * warm_up
    return [Slot(*pair) for pair in zip([*forwards, *idle], [*idle, *backwards], strict=True)]


def sends_first(stage: int, source: int) -> bool:
    """Whether a stage launches its send before its receive from `source`, in one direction.

    NCCL needs one order of launches on all ranks, even across communicators: if every stage sent
    first, each could wait for good for a receive that is queued behind its peer's send. So the
    even stages' sends go first, then the odd stages', each in rising order.
    """
    return (stage % 2, stage) < (source % 2, source)


@dataclass(frozen=True)
class Arrival:
    """A tensor from a neighbouring stage, and the event after which it is there."""

    data: Handle[Tensor]
    event: Event


class Channel:
    """Carries activations or gradients one way round the stages.

    A transfer holds its stream until the peer takes part. Sending and receiving therefore have a
    stream each, and never hold up each other, the all-to-alls or compute.
    """

    def __init__(self, runtime: Runtime, placement: Placement, direction: str) -> None:
        settings, stages = placement.settings, placement.settings.pipeline_stages
        self._direction = direction
        self._shape = (settings.batch * settings.sequence, settings.hidden)
        self._dtype, self._device = getattr(torch, settings.dtype), runtime.device
        step = 1 if direction == "forward" else -1
        self._to, self._source = ((placement.stage + way) % stages for way in (step, -step))
        self._sends_first = sends_first(placement.stage, self._source)
        sending, receiving = (
            runtime.stream(f"{side}_{direction}", high_priority=True) for side in ("send", "recv")
        )
        edges: list[Communicator] = []
        for sender in range(stages):
            stream = sending if sender == placement.stage else receiving
            edges.append(runtime.communicator(stream, placement.pipeline_groups))
            self._connect(edges[-1], sender, (sender + step) % stages)
        self._outgoing, self._incoming = edges[placement.stage], edges[self._source]

    def exchange(self, parts: list[Handle[Tensor]], receive: bool, after: Event) -> Arrival | None:
        """Send the sum of `parts`, if there are any, and receive a tensor if asked to.

        An input with two readers has two gradients, hence the sum.
        """
        if parts and self._sends_first:
            self._send(parts, after)
        arrival = self._receive(after) if receive else None
        if parts and not self._sends_first:
            self._send(parts, after)
        return arrival

    def _send(self, parts: list[Handle[Tensor]], after: Event) -> None:
        stream = self._outgoing.stream
        with label(f"pipeline_send {self._direction}"):
            stream.wait(after)
            tensor, *others = parts
            for other in others:
                tensor = stream.compute("elementwise", torch.add, tensor, other)
            self._outgoing.send(tensor, self._to)

    def _receive(self, after: Event) -> Arrival:
        stream = self._incoming.stream
        with label(f"pipeline_recv {self._direction}"):
            stream.wait(after)
            buffer = stream.compute("allocate", self._new_buffer, self._shape)
            return Arrival(self._incoming.recv(buffer, self._source), stream.record())

    def _new_buffer(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def _connect(self, edge: Communicator, sender: int, receiver: int) -> None:
        """NCCL blocks the host in a pair's first transfer, which mid-schedule could deadlock."""
        # Memory from the compute stream could still be in use by kernels queued there.
        buffer = edge.stream.compute("allocate", self._new_buffer, (1,))
        if edge.rank == sender:
            edge.send(buffer, receiver)
        elif edge.rank == receiver:
            edge.recv(buffer, sender)
        edge.stream.synchronize()
