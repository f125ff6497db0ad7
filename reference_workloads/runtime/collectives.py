"""Collectives as tasks on a stream."""

import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from reference_workloads.runtime.link import Link
from reference_workloads.runtime.streams import Handle, Occupancy, Stream, Task

T = TypeVar("T")
Operand = Tensor | Handle[Tensor]
Sizes = Sequence[int] | Handle[Sequence[int]] | None
_Rows = list[int] | None

# torch 2.13 renames these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_SENDER_READY, _RECEIVER_READY = 1, 2


@dataclass(frozen=True)
class Traffic:
    """A transfer's size as nccl-tests counts it, and what crosses this rank's link each way."""

    size: int
    sent: int
    received: int


class Communicator:
    """A process group tied to one stream; get one from `Runtime.communicator`.

    Operands are tensors or handles. Gathers and scatters work along dimension 0, ranks are
    positions in the group, and nothing is recorded for autograd.
    """

    def __init__(
        self,
        stream: Stream,
        group: dist.ProcessGroup,
        name: str,
        link: Link | None,
        *,
        is_emulated: bool = False,
    ) -> None:
        self.stream = stream
        self.group = group
        self.name = name
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.is_emulated = is_emulated
        self._link = link
        self._sequence = count()

    def all_gather(
        self,
        shard: Operand,
        out: Operand | None = None,
        *,
        occupancy: Occupancy | None = None,
        small: bool = False,
    ) -> Handle[Tensor]:
        """Every rank's shard, in rank order."""

        def gather(shard: Tensor, out: Tensor | None) -> Tensor:
            if out is None:
                out = shard.new_empty(self.size * len(shard), *shard.shape[1:])
            _all_gather(_wire(out), _wire(shard.contiguous()), group=self.group)
            return out

        def traffic(shard: Tensor, _: object) -> Traffic:
            return self.ring_traffic(shard.nbytes * self.size)

        return self.transfer(
            "all_gather", gather, shard, out, traffic=traffic, occupancy=occupancy, small=small
        )

    def reduce_scatter(self, full: Operand, out: Operand | None = None) -> Handle[Tensor]:
        """This rank's rows of the sum. `out` may be a strided view."""

        def scatter(full: Tensor, out: Tensor | None) -> Tensor:
            total = self._sum_own_rows(full.contiguous())
            return total if out is None else out.copy_(total)

        def traffic(full: Tensor, _: object) -> Traffic:
            return self.ring_traffic(full.nbytes)

        return self.transfer("reduce_scatter", scatter, full, out, traffic=traffic)

    def all_reduce(self, tensor: Operand) -> Handle[Tensor]:
        """Sum over the ranks, in place."""

        def reduce(tensor: Tensor) -> Tensor:
            dist.all_reduce(tensor, group=self.group)
            return tensor

        def traffic(tensor: Tensor) -> Traffic:
            return self.ring_traffic(tensor.nbytes, passes=2)

        return self.transfer("all_reduce", reduce, tensor, traffic=traffic)

    def all_to_all(
        self, tensor: Operand, send_rows: Sizes = None, receive_rows: Sizes = None
    ) -> Handle[Tensor]:
        """Send `send_rows[j]` rows to rank j and get `receive_rows[j]`; equal shares by default."""
        return self.all_to_all_together([tensor], send_rows, receive_rows).part(0)

    def all_to_all_together(
        self, tensors: Sequence[Operand], send_rows: Sizes = None, receive_rows: Sizes = None
    ) -> Handle[list[Tensor]]:
        """One all-to-all for each tensor, all split alike and started together as one task."""
        if (send_rows is None) != (receive_rows is None):
            raise ValueError("give all_to_all both send_rows and receive_rows, or neither")

        def exchange(tensors: list[Tensor], send: _Rows, receive: _Rows) -> list[Tensor]:
            rows = sum(receive) if receive else len(tensors[0])
            outs = [tensor.new_empty(rows, *tensor.shape[1:]) for tensor in tensors]
            # On CUDA a blocking call stays on this stream, and does not block the host.
            start = partial(dist.all_to_all_single, group=self.group, async_op=outs[0].is_cpu)
            requests = [
                start(_wire(out), _wire(tensor.contiguous()), receive, send)
                for out, tensor in zip(outs, tensors, strict=True)
            ]
            for request in filter(None, requests):
                request.wait()
            return outs

        def traffic(tensors: list[Tensor], send: _Rows, receive: _Rows) -> Traffic:
            row = sum(tensor.shape[1:].numel() * tensor.element_size() for tensor in tensors)
            if send is None or receive is None:
                return self.ring_traffic(row * len(tensors[0]))
            sent, received = (row * (sum(rows) - rows[self.rank]) for rows in (send, receive))
            return Traffic(row * sum(send), sent, received)

        operands = (list(tensors), send_rows, receive_rows)
        return self.transfer("all_to_all", exchange, *operands, traffic=traffic)

    def send(self, tensor: Operand, to: int) -> None:
        """Holds the stream until the peer has received."""
        self._point_to_point("send", tensor, to, None, None, None)

    def recv(self, out: Operand, source: int) -> Handle[Tensor]:
        """Fill `out`."""
        return self._point_to_point("recv", None, None, out, source, None)

    def send_recv(
        self, tensor: Operand, to: int, out: Operand, source: int, *, whole_group: bool = True
    ) -> Handle[Tensor]:
        """Send and receive at once. `whole_group` says that all members do so, as in a ring."""
        seq = next(self._sequence) if whole_group else None
        return self._point_to_point("send_recv", tensor, to, out, source, seq)

    def transfer(
        self,
        collective: str,
        function: Callable[..., T],
        *args: Any,
        traffic: Callable[..., Traffic],
        occupancy: Occupancy | None = None,
        small: bool = False,
    ) -> Handle[T]:
        """Enqueue `function(*args)` as a collective of the whole group, under the link.

        `traffic(*args)` is called when the task runs. Under a link the members first trade their
        arrival times. That would double the latency of a tiny message, so with `small`, which all
        members must set alike, the link's clock starts after the real transfer instead.
        """

        def run(*values: Any) -> T:
            if small:
                result = function(*values)
                with self._on_link(traffic(*values), meet=lambda arrival: []):
                    return result
            with self._on_link(traffic(*values), self._meet_group):
                return function(*values)

        return self._enqueue(collective, run, args, traffic, occupancy, seq=next(self._sequence))

    def ring_traffic(self, size: int, passes: int = 1) -> Traffic:
        """All of `size` bytes but this rank's own share cross the link, `passes` times."""
        wire = passes * size * (self.size - 1) // self.size
        return Traffic(size, wire, wire)

    def _sum_own_rows(self, full: Tensor) -> Tensor:
        if len(full) % self.size:
            raise ValueError(f"cannot scatter {len(full)} rows evenly over {self.size} ranks")
        if full.is_cuda or self.is_emulated:
            total = full.new_empty(len(full) // self.size, *full.shape[1:])
            _reduce_scatter(total, full, group=self.group)
            return total
        # gloo's own reduce-scatter is an all-reduce inside, which moves twice the bytes.
        parts = torch.empty_like(full)
        dist.all_to_all_single(parts, full, group=self.group)
        total, *others = parts.tensor_split(self.size)
        for part in others:
            total = total + part
        return total

    def _point_to_point(
        self,
        collective: str,
        tensor: Operand | None,
        to: int | None,
        out: Operand | None,
        source: int | None,
        seq: int | None,
    ) -> Handle[Any]:
        def traffic(tensor: Tensor | None, out: Tensor | None) -> Traffic:
            sent, received = (0 if item is None else item.nbytes for item in (tensor, out))
            return Traffic(max(sent, received), sent, received)

        def run(tensor: Tensor | None, out: Tensor | None) -> Tensor | None:
            outgoing = None if tensor is None else tensor.contiguous()
            requests = self._post((dist.isend, outgoing, to, 0), (dist.irecv, out, source, 0))
            with self._on_link(traffic(tensor, out), partial(self._meet_peers, to, source)):
                for request in requests:
                    request.wait()
            return out

        sides = [
            dist.get_global_rank(self.group, rank) for rank in (to, source) if rank is not None
        ]
        peers = dict(zip(("peer", "source"), sides, strict=False))
        return self._enqueue(collective, run, (tensor, out), traffic, None, seq=seq, **peers)

    def _post(self, *messages: tuple[Any, Tensor | None, int | None, int]) -> list[dist.Work]:
        """Start (isend or irecv, tensor, peer, tag) together, passing over those with no peer."""
        return dist.batch_isend_irecv(
            [
                dist.P2POp(start, _wire(tensor), group=self.group, tag=tag, group_peer=peer)
                for start, tensor, peer, tag in messages
                if tensor is not None and peer is not None
            ]
        )

    def _meet_group(self, arrival: float) -> list[float]:
        ours, theirs = _times(arrival, self.size), _times(arrival, self.size)
        dist.all_to_all_single(theirs, ours, group=self.group)
        return theirs.tolist()

    def _meet_peers(self, to: int | None, source: int | None, arrival: float) -> list[float]:
        ours, receivers, senders = (_times(arrival, 1) for _ in range(3))
        requests = self._post(
            (dist.isend, ours, to, _SENDER_READY),
            (dist.irecv, receivers, to, _RECEIVER_READY),
            (dist.isend, ours, source, _RECEIVER_READY),
            (dist.irecv, senders, source, _SENDER_READY),
        )
        for request in requests:
            request.wait()
        return [receivers.item(), senders.item()]

    def _on_link(
        self, traffic: Traffic, meet: Callable[[float], list[float]]
    ) -> AbstractContextManager[None]:
        """Wire time runs from the last member's arrival; `meet` trades the arrival times."""
        if self._link is None:
            return nullcontext()
        arrival = time.monotonic()
        arrivals = meet(arrival)
        # The bounds keep another machine's clock from doing harm.
        start = min(max([arrival, *arrivals]), time.monotonic())
        return self._link.carry(traffic.sent, traffic.received, start)

    def _enqueue(
        self,
        collective: str,
        run: Callable[..., T],
        args: tuple[Any, ...],
        traffic: Callable[..., Traffic],
        occupancy: Occupancy | None,
        **identity: int | None,
    ) -> Handle[T]:
        def fields(*values: Any) -> dict[str, object]:
            size = traffic(*values).size
            return {"bytes": size, "group": self.name, "group_size": self.size, **identity}

        with torch.no_grad():
            return self.stream.enqueue(Task(f"comm:{collective}", run, args, occupancy, fields))


def _times(seconds: float, count: int) -> Tensor:
    return torch.frombuffer(array("d", [seconds] * count), dtype=torch.float64)


def _wire(tensor: Tensor) -> Tensor:
    """Backends do not all know the FP8 types, so those travel as bytes."""
    is_fp8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.view(torch.uint8) if is_fp8 else tensor
