"""DDP and ZeRO-2, and the buckets that all jobs but FSDP reduce their gradients in."""

from contextlib import nullcontext
from dataclasses import dataclass

from tests.simulator.distributed import ProcessGroup
from tests.simulator.host import Group
from tests.simulator.training import MB, MUL, Job, Model, autograd_node, launch

COPY_US_PER_MB = 0.8


def mesh(host, inner, inner_name, link_factor=1.0):
    """The rank's process groups along the two dimensions of a mesh: the inner one, then `dp`."""
    ranks = host.machine.ranks
    if ranks % inner:
        raise ValueError(f"{ranks} ranks do not divide into groups of {inner}")
    row, column = divmod(host.rank, inner)
    across = range(row * inner, (row + 1) * inner)
    down = range(column, ranks, inner)
    return (
        ProcessGroup(host, Group(str(1 + inner + row), inner_name, across, link_factor)),
        ProcessGroup(host, Group(str(1 + column), "mesh_dp", down)) if len(down) > 1 else None,
    )


@dataclass(frozen=True, kw_only=True)
class Bucketed(Job):
    bucket_mb: float = 25.0
    gradient_collective: str = "all_reduce"
    accumulate: int = 1
    """Micro-batches in a step."""
    no_sync: bool = False
    """Reduces only the gradients of the last of them."""
    blocking_buckets: bool = False
    """Reduces each bucket on the compute stream, so that nothing runs beside it."""


class Reducer:
    """DDP's buckets: each is reduced as soon as its gradients are ready."""

    def __init__(self, job, host, group, share=1.0, blocking=False):
        self._job, self._host, self._group, self._blocking = job, host, group, blocking
        self._layer_mb = job.layer_mb * share
        self._filled_mb, self._pending = 0, []
        self.syncs = True

    def on_gradient(self, share):
        size_mb = share * self._layer_mb
        with self._host.op("torch::distributed::reducer::mul_out"):
            launch(self._host, "aten::mul", MUL, 2 + COPY_US_PER_MB * size_mb)
        self.add(size_mb)

    def add(self, size_mb):
        self._filled_mb += size_mb * self.syncs
        if self._filled_mb >= self._job.bucket_mb:
            self._reduce()

    def flush(self):
        if self._filled_mb:
            with autograd_node(self._host, "torch::autograd::AccumulateGrad"):
                self._reduce()

    def wait(self):
        for event in self._pending:
            self._host.work(5)
            self._host.wait(event)
        self._pending = []

    def _reduce(self):
        kind, size, self._filled_mb = self._job.gradient_collective, round(self._filled_mb * MB), 0
        if self._blocking:
            self._group.collective(kind, size)
        else:
            self._pending.append(self._group.collective(kind, size, async_op=True))


def data_parallel_step(model, share=1.0, sharded=False):
    """The step of a rank that holds `share` of each layer. With `sharded`, it updates less."""
    job, host, group = model.job, model.host, model.replicas
    reducer = group and Reducer(job, host, group, share, job.blocking_buckets)
    if reducer:
        model.on_gradient = reducer.on_gradient

    def micro_batch(is_last):
        model.load_batch()
        is_ddp = reducer and not sharded
        wrapper = host.range("DistributedDataParallel.forward") if is_ddp else nullcontext()
        with model.label("forward"), wrapper:
            model.forward_pass()
        model.loss()
        model.metrics(late=False)
        if reducer:
            reducer.syncs = is_last or not job.no_sync
        with model.backward():
            model.backward_pass()
            if reducer:
                reducer.flush()
            model.metrics(late=True)
            if reducer:
                reducer.wait()

    def step():
        for number in range(job.accumulate):
            micro_batch(number == job.accumulate - 1)
        model.finish_step(job.layers, share / len(group.group.ranks) if sharded else share)

    return step


@dataclass(frozen=True, kw_only=True)
class DDP(Bucketed):
    def prepare(self, host):
        return data_parallel_step(Model(self, host, ProcessGroup(host, host.world)))


@dataclass(frozen=True, kw_only=True)
class GradientHooks(Job):
    """Data parallelism by hand: a hook on each weight all-reduces its gradient."""

    async_op: bool = False
    """Waits for them all before the optimiser, and not for each at once."""

    def prepare(self, host):
        group, pending = ProcessGroup(host, host.world), []
        model = Model(self, host, group)

        def reduce(share):
            size = round(share * self.layer_mb * MB)
            pending.append(group.collective("all_reduce", size, self.async_op))

        def step():
            model.load_batch()
            model.forward_pass()
            model.loss()
            with model.backward():
                model.backward_pass()
            for event in filter(None, pending):
                host.wait(event)
            pending.clear()
            model.finish_step(self.layers)

        model.on_gradient = reduce
        return step


@dataclass(frozen=True, kw_only=True)
class ZeRO(Bucketed):
    """ZeRO-2: buckets are reduce-scattered, a rank updates its shard, and all gather the result."""

    gradient_collective: str = "reduce_scatter"
    overlap_gather: bool = False
    """Gathers a layer at a time in the next forward pass, each beside the layer before it."""

    def prepare(self, host):
        group, size = ProcessGroup(host, host.world), round(self.layers * self.layer_mb * MB)
        model = Model(self, host, group)
        gathering = []

        def gather():
            gathering.append(group.collective("all_gather", size // self.layers, async_op=True))

        def before_layer(layer):
            if layer == 0:
                gather()
            host.wait(gathering.pop())
            if layer + 1 < self.layers:
                gather()

        if self.overlap_gather:
            model.before_layer = before_layer
        else:
            model.after_optimizer = lambda: group.collective("all_gather", size)
        return data_parallel_step(model, sharded=True)
