"""A row-parallel projection whose output is shared out among the ranks and routed to experts."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reference_workloads.moe_reduce_scatter.collectives import PeerCollectives
from reference_workloads.moe_reduce_scatter.sizes import MoEShape, check_divides
from reference_workloads.moe_reduce_scatter.transfer import communicate
from reference_workloads.runtime import differentiable_task, label

__all__ = ["MoELayer", "MoEShape"]


class MoELayer(nn.Module):
    """h = x W^T, summed over the ranks; y = h + the gated outputs of h's `top_k` experts.

    Each rank passes in its features of every token, [tokens, hidden / P], and gets back its share
    of y: [tokens / P, hidden], or [tokens, hidden / P] with `split_last_dim`. No token is dropped.
    `reduce_scatter` chooses how h is summed and shared out, and changes no bit of any result.
    """

    def __init__(
        self,
        shape: MoEShape,
        sums: PeerCollectives,
        *,
        reduce_scatter: bool = True,
        split_last_dim: bool = False,
        seed: int = 0,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self._sums, self._group = sums, sums.communicator
        self._stream = self._group.stream
        rank, ranks = self._group.rank, self._group.size
        shape.check(ranks)
        self.shape = shape
        self.reduce_scatter, self.split_last_dim = reduce_scatter, split_last_dim
        self._split_dim = 1 if split_last_dim else 0
        local = shape.experts // ranks
        self._own_experts = slice(rank * local, (rank + 1) * local)
        generator = torch.Generator(device).manual_seed(seed)

        def weights(*size: int, fan_in: int) -> Tensor:
            return torch.randn(size, generator=generator, device=device).div_(fan_in**0.5).to(dtype)

        router = weights(shape.experts, shape.hidden, fan_in=shape.hidden)
        self.router = nn.Parameter(self._own_share(router) if split_last_dim else router)
        generator.manual_seed(seed + 1 + rank)
        self.projection = nn.Parameter(
            weights(shape.hidden, shape.hidden // ranks, fan_in=shape.hidden)
        )
        self.up = nn.Parameter(weights(local, shape.ffn, shape.hidden, fan_in=shape.hidden))
        self.down = nn.Parameter(weights(local, shape.hidden, shape.ffn, fan_in=shape.ffn))

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        stream = self._stream
        part = differentiable_task(stream, "gemm", F.linear, x, self.projection)
        hidden = communicate("projection_sum", part, self._sum_and_split, self._gather_shares)

        tokens, gates, order, counts = differentiable_task(
            stream, "route", self._route, hidden, self._logits(hidden)
        )
        routes = self._exchange_counts(counts)
        send, receive = self._rows_per_rank(routes)
        outward = partial(self._all_to_all, send, receive)
        back = partial(self._all_to_all, receive, send)

        tokens = communicate("moe_dispatch", tokens, outward, back)
        experts = partial(self._experts, [row[self._own_experts] for row in routes])
        tokens = differentiable_task(stream, "experts", experts, tokens, self.up, self.down)
        tokens = communicate("moe_combine", tokens, back, outward)
        y: Tensor = differentiable_task(stream, "unroute", _unroute, tokens, gates, order, hidden)
        return y

    def _sum_and_split(self, part: Tensor) -> Tensor:
        """The only place where the two variants differ."""
        if self.reduce_scatter:
            return self._sums.reduce_scatter(part, split_last_dim=self.split_last_dim).result()
        return self._stream.compute("split", self._own_share, self._sums.all_reduce(part)).result()

    def _own_share(self, whole: Tensor) -> Tensor:
        share = whole.chunk(self._group.size, self._split_dim)[self._group.rank]
        return share.clone(memory_format=torch.contiguous_format)

    def _gather_shares(self, share: Tensor) -> Tensor:
        rows = self._group.all_gather(share)
        if not self.split_last_dim:
            return rows.result()
        return self._stream.compute(
            "concatenate", lambda rows: torch.cat(rows.chunk(self._group.size), dim=1), rows
        ).result()

    def _logits(self, hidden: Tensor) -> Tensor:
        def all_reduce(tensor: Tensor) -> Tensor:
            return self._sums.all_reduce(tensor).result()

        def score(hidden: Tensor, router: Tensor) -> Tensor:
            return F.linear(hidden.float(), router.float())

        if self.split_last_dim:
            # A rank sees part of each token, and later gates only that part of its output.
            part = differentiable_task(self._stream, "gemm", score, hidden, self.router)
            return communicate("router_sum", part, all_reduce, all_reduce)
        # Every rank holds the whole router but sees only its own tokens.
        router = communicate("router_sum", self.router, lambda same: same, all_reduce)
        logits: Tensor = differentiable_task(self._stream, "gemm", score, hidden, router)
        return logits

    def _route(self, hidden: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One copy of each token per chosen expert, sorted by expert."""
        gates, chosen = logits.softmax(dim=1).topk(self.shape.top_k, dim=1)
        order = chosen.flatten().argsort(stable=True)
        # Copying and then permuting leaves the backward pass no sum whose order could vary.
        copies = hidden.unsqueeze(1).expand(-1, self.shape.top_k, -1).flatten(0, 1)
        counts = torch.bincount(chosen.flatten(), minlength=self.shape.experts)
        return copies.index_select(0, order), gates.to(hidden.dtype), order, counts

    def _exchange_counts(self, counts: Tensor) -> list[list[int]]:
        """Rows that each rank sends to each expert. Reading them makes the host wait."""
        if self.split_last_dim:
            return [counts.tolist()] * self._group.size
        with label("token_counts"):
            gathered = self._group.all_gather(counts)
        return gathered.result().view(self._group.size, -1).tolist()

    def _rows_per_rank(self, routes: list[list[int]]) -> tuple[list[int], list[int]]:
        own, local = routes[self._group.rank], len(self.up)
        send = [sum(own[first : first + local]) for first in range(0, len(own), local)]
        return send, [sum(row[self._own_experts]) for row in routes]

    def _all_to_all(self, send: list[int], receive: list[int], rows: Tensor) -> Tensor:
        return self._group.all_to_all(rows, send, receive).result()

    def _experts(self, counts: list[list[int]], rows: Tensor, up: Tensor, down: Tensor) -> Tensor:
        """Rows arrive and leave in blocks of `counts[source][expert]`.

        An expert's blocks are different tokens, or with `split_last_dim` parts of the same ones.
        """
        blocks = list(rows.split([count for source in counts for count in source]))
        for expert, (first, second) in enumerate(zip(up.unbind(), down.unbind(), strict=True)):
            own = blocks[expert :: len(up)]
            output = F.linear(F.gelu(F.linear(torch.cat(own, self._split_dim), first)), second)
            sizes = [block.shape[self._split_dim] for block in own]
            blocks[expert :: len(up)] = output.split(sizes, self._split_dim)
        return torch.cat(blocks)

    def _check(self, x: Tensor) -> None:
        features = self.projection.shape[1]
        if x.dim() != 2 or x.shape[1] != features:
            raise ValueError(f"the input must be [tokens, {features}], not {list(x.shape)}")
        check_divides("tokens", len(x), self._group.size)


def _unroute(rows: Tensor, gates: Tensor, order: Tensor, residual: Tensor) -> Tensor:
    by_token = rows.index_select(0, order.argsort()).view(*gates.shape, -1)
    return residual + (by_token * gates.unsqueeze(2)).sum(dim=1)
