"""Tensor parallelism, with all-reduces or as sequence parallelism."""

from dataclasses import dataclass

from tests.simulator.jobs.data_parallel import Bucketed, data_parallel_step, mesh
from tests.simulator.training import MB, Model, autograd_node


@dataclass(frozen=True, kw_only=True)
class TensorParallel(Bucketed):
    """DTensor's tensor parallelism over neighbouring ranks, and DDP across those groups."""

    tp: int = 2
    activation_mb: float = 16.0
    tp_link_factor: float = 4.0
    tp_collective: str = "all_reduce"
    """What follows each block, without `sequence_parallel`."""
    sequence_parallel: bool = False
    chunked: tuple[str, ...] = ()
    """Of sequence parallelism's "all_gather" and "reduce_scatter", those that are cut into chunks
    with their GEMM, so that the two overlap."""

    @property
    def replica_size(self):
        return self.tp

    def prepare(self, host):
        tp, dp = mesh(host, self.tp, "mesh_tp", self.tp_link_factor)
        if self.sequence_parallel:
            return data_parallel_step(_SequenceParallel(self, host, dp, tp), 1 / self.tp)
        model, size = Model(self, host, dp), round(self.activation_mb * MB)

        def reduce():
            with host.op(f"_c10d_functional::{self.tp_collective}"):
                done = tp.collective(self.tp_collective, size, async_op=True)
            host.work(5)
            with host.op("_c10d_functional::wait_tensor"):
                host.wait(done)

        def forward():
            with host.op("Redistribute"):
                reduce()

        def backward():
            with autograd_node(host, "RedistributeBackward"), host.op("RedistributeBackward"):
                reduce()

        model.after_block, model.after_block_backward = forward, backward
        return data_parallel_step(model, 1 / self.tp)


class _SequenceParallel(Model):
    """A block's first linear layer needs an all-gather, and its last feeds a reduce-scatter.

    In the backward pass the two swap.
    """

    def __init__(self, job, host, replicas, tp):
        super().__init__(job, host, replicas)
        self._tp, self._size = tp, round(job.activation_mb * MB)

    def forward_block(self, operators):
        norm, first, middle, last = ((own.name, own.kernel, own.us) for own in operators)
        self.compute(*norm)
        self._gather_then(*first)
        self.compute(*middle)
        self._scatter_after(*last)

    def backward_operator(self, operator, block):
        if not operator.weights:
            super().backward_operator(operator, block)
            return
        input_gradient, weight_gradient = operator.backward
        if operator is block[-1]:
            self._gather_then(*input_gradient)
            self.compute(*weight_gradient)
        else:
            self.compute(*weight_gradient)
            self._scatter_after(*input_gradient)

    def _gather_then(self, op, kernel, us):
        if "all_gather" not in self.job.chunked:
            self._tp.collective("all_gather", self._size)
            self.compute(op, kernel, us)
            return
        for arrival in [self._send_chunk("all_gather") for _ in range(self.job.tp - 1)]:
            self.compute(op, kernel, us / self.job.tp)
            self.host.wait(arrival)
        self.compute(op, kernel, us / self.job.tp)

    def _scatter_after(self, op, kernel, us):
        if "reduce_scatter" not in self.job.chunked:
            self.compute(op, kernel, us)
            self._tp.collective("reduce_scatter", self._size)
            return
        for _ in range(self.job.tp - 1):
            self.compute(op, kernel, us / self.job.tp)
            sent = self._send_chunk("reduce_scatter")
        self.compute(op, kernel, us / self.job.tp)
        self.host.wait(sent)

    def _send_chunk(self, kind):
        """One hop of a ring. There is one fewer than chunks, since a rank's own is never sent."""
        return self._tp.collective(kind, self._size // (self.job.tp - 1), async_op=True)
