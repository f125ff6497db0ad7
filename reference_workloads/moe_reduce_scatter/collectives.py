"""A reduce-scatter and an all-reduce over peer buffers, which add in the same order."""

import warnings
from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from reference_workloads.moe_reduce_scatter.peer_memory import (
    PeerMemory,
    PeerMemoryUnavailableError,
    open_peer_memory,
)
from reference_workloads.moe_reduce_scatter.sizes import check_buffers
from reference_workloads.runtime import Communicator, Handle
from reference_workloads.runtime.collectives import Operand

# torch 2.13 renames these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class PeerCollectives:
    """Sums over the ranks of `communicator`, enqueued on its stream. Use in a `with` block.

    Ranks are always added in the order 0, 1, ..., in the tensor's own dtype, so a reduce-scatter
    equals a slice of the all-reduce bit for bit. A message larger than `buffer_bytes` goes through
    an all-to-all instead, with the same result; so does every message if the ranks cannot map each
    other's memory. An emulated rank has no peers to map, and calls its process group. All ranks
    must construct this together, while the stream is idle.
    """

    def __init__(
        self,
        communicator: Communicator,
        device: torch.device,
        *,
        buffer_bytes: int = 64 << 20,
        timeout_s: float = 60.0,
    ) -> None:
        check_buffers(buffer_bytes, timeout_s)
        self.communicator = communicator
        self._buffer_bytes = buffer_bytes
        self._memory: PeerMemory | None = None
        if buffer_bytes and not communicator.is_emulated:
            try:
                self._memory = open_peer_memory(buffer_bytes, device, communicator.group, timeout_s)
            except PeerMemoryUnavailableError as reason:
                warnings.warn(f"{reason}; sums go through all-to-all instead", stacklevel=2)

    def reduce_scatter(self, partial: Operand, *, split_last_dim: bool = False) -> Handle[Tensor]:
        """This rank's share of the sum: a block of rows, or of columns with `split_last_dim`."""
        communicator = self.communicator
        return communicator.transfer(
            "reduce_scatter",
            lambda partial: self._reduce_scatter(partial, -1 if split_last_dim else 0),
            partial,
            traffic=lambda partial: communicator.ring_traffic(partial.nbytes),
        )

    def all_reduce(self, partial: Operand) -> Handle[Tensor]:
        """The whole sum, in a new tensor: a reduce-scatter and then an all-gather."""
        communicator = self.communicator
        return communicator.transfer(
            "all_reduce",
            lambda partial: self._all_reduce(partial.reshape(-1)).view(partial.shape),
            partial,
            traffic=lambda partial: communicator.ring_traffic(partial.nbytes, passes=2),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error a task may be stuck for good, so do not wait for it.
        try:
            if kind is None:
                self.communicator.stream.synchronize()
        finally:
            if self._memory is not None:
                self._memory.close()
                self._memory = None

    def _reduce_scatter(self, partial: Tensor, dim: int) -> Tensor:
        if self.communicator.is_emulated:
            shares = self._shares(partial, dim).contiguous()
            total = torch.empty_like(shares[0])
            _reduce_scatter(total, shares.flatten(0, 1), group=self.communicator.group)
            return total
        memory = self._memory_for(partial)
        if memory is None:
            return self._reduce_through_all_to_all(partial, dim)
        staged = self._stage(memory, partial)
        total = _add_in_order([self._own_share(peer, dim) for peer in staged])
        memory.barrier()  # Nobody may stage the next message while a peer still reads this one.
        return total

    def _all_reduce(self, partial: Tensor) -> Tensor:
        if self.communicator.is_emulated:
            total = partial.clone()
            dist.all_reduce(total, group=self.communicator.group)
            return total
        memory = self._memory_for(partial)
        if memory is None:
            total = torch.empty_like(partial)
            share = self._reduce_through_all_to_all(partial, 0)
            _all_gather(total, share, group=self.communicator.group)
            return total
        staged = self._stage(memory, partial)
        shares = [self._own_share(peer, 0) for peer in staged]
        # No peer reads this part of our buffer until the next barrier.
        shares[self.communicator.rank].copy_(_add_in_order(shares))
        memory.barrier()
        total = torch.cat([self._shares(peer, 0)[rank] for rank, peer in enumerate(staged)])
        memory.barrier()
        return total

    def _memory_for(self, partial: Tensor) -> PeerMemory | None:
        return self._memory if 0 < partial.nbytes <= self._buffer_bytes else None

    def _stage(self, memory: PeerMemory, partial: Tensor) -> list[Tensor]:
        """Publish this rank's tensor, and return everyone's once all have arrived."""
        staged = [
            buffer[: partial.nbytes].view(partial.dtype).view(partial.shape)
            for buffer in memory.buffers
        ]
        staged[self.communicator.rank].copy_(partial)
        memory.barrier()
        return staged

    def _reduce_through_all_to_all(self, partial: Tensor, dim: int) -> Tensor:
        # Splitting columns costs a copy here, which reading a peer's buffer in place avoids.
        outgoing = self._shares(partial, dim).contiguous()
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.communicator.group)
        return _add_in_order(incoming.unbind())

    def _own_share(self, tensor: Tensor, dim: int) -> Tensor:
        return self._shares(tensor, dim)[self.communicator.rank]

    def _shares(self, tensor: Tensor, dim: int) -> Tensor:
        """A view of `tensor` whose first index is the rank that owns that part of `dim`."""
        ranks, length = self.communicator.size, tensor.shape[dim]
        if length % ranks:
            raise ValueError(
                f"cannot split {length} (dimension {dim} of {tuple(tensor.shape)}) "
                f"evenly over {ranks} ranks"
            )
        return torch.unflatten(tensor, dim, (ranks, length // ranks)).movedim(dim % tensor.dim(), 0)


def _add_in_order(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0].clone(memory_format=torch.contiguous_format)
    total = parts[0] + parts[1]
    for part in parts[2:]:
        total += part
    return total
