"""Context parallelism: keys and values travel round a ring, beside the attention on each block."""

from dataclasses import dataclass

from tests.simulator.distributed import ProcessGroup
from tests.simulator.host import Group
from tests.simulator.jobs.data_parallel import Bucketed, data_parallel_step
from tests.simulator.training import ATTENTION, MB, Model


@dataclass(frozen=True, kw_only=True)
class RingAttention(Bucketed):
    """Causal attention. A rank skips the blocks of later ranks, and half of its own."""

    block_mb: float = 4.0
    block_factor: float = 2.0
    """How much longer attention takes on a full block than in other jobs."""
    zigzag: bool = False
    """Gives each rank an early and a late part of the sequence, and so half of every block."""

    def prepare(self, host):
        return data_parallel_step(_Ring(self, host, ProcessGroup(host, host.world)))


class _Ring(Model):
    def __init__(self, job, host, replicas):
        super().__init__(job, host, replicas)
        self._ring = ProcessGroup(host, Group("1", "mesh_cp", host.world.ranks))

    def forward_operator(self, operator):
        if operator is ATTENTION:
            self._attend(operator.name, operator.kernel, operator.us)
        else:
            super().forward_operator(operator)

    def backward_operator(self, operator, block):
        if operator is ATTENTION:
            self._attend(*operator.backward[0])
        else:
            super().backward_operator(operator, block)

    def _attend(self, op, kernel, us):
        job, rank, size = self.job, self.host.rank, round(self.job.block_mb * MB)
        hop = [("send", (rank + 1) % job.ranks, size), ("recv", (rank - 1) % job.ranks, size)]
        for turn in range(job.ranks):
            arrival = self._ring.batch(hop) if turn + 1 < job.ranks else None
            share = 0.5 if job.zigzag or turn == 0 else float(turn <= rank)
            if share:
                self.compute(op, kernel, us * job.block_factor * share)
            if arrival is not None:
                self.host.wait(arrival)
