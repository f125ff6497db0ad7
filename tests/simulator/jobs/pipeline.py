"""The 1F1B schedule, alone or with data-parallel replicas."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean

from tests.simulator.jobs.data_parallel import Reducer, mesh
from tests.simulator.training import MB, Job, Model


@dataclass(frozen=True, kw_only=True)
class Pipeline(Job):
    """The 1F1B schedule, with `layers` in each stage. Only the first and last stage load data."""

    layers: int = 2
    stages: int | None = None
    """By default every rank is one. With fewer, replicas all-reduce their gradients at the end."""
    micro_batches: int = 8
    activation_mb: float = 8.0
    pp_link_factor: float = 1.0
    bucket_mb: float | None = None
    """Reduces gradients in buckets during the last backward pass, and not all at once after it."""
    gradient_collective: str = "all_reduce"
    heavy_stage: dict[int, float] = field(default_factory=dict)
    """For a stage, the factor by which its kernels are larger."""
    extra_layers: dict[int, int] = field(default_factory=dict)
    """For a stage, how many more layers it has."""
    batched: bool = False
    """Uses `batch_isend_irecv`, so a send and the receive that crosses it are one kernel."""
    action_ranges: bool = True
    """Writes ranges such as `PP:1F0`, as PyTorch's schedule runtime does and Schedule1F1B not."""

    @property
    def replica_size(self):
        return self.stages or self.ranks

    def balanced(self):
        job = super().balanced()
        mean = fmean(
            self.heavy_stage.get(stage, 1) * (1 + self.extra_layers.get(stage, 0) / self.layers)
            for stage in range(self.replica_size)
        )
        return replace(job, compute_scale=job.compute_scale * mean, heavy_stage={}, extra_layers={})

    def prepare(self, host):
        return _Stage(self, host).step


class _Stage:
    def __init__(self, job, host):
        self.job, self.host, self.stages = job, host, job.replica_size
        self.pp, self.dp = mesh(host, self.stages, "mesh_pp", job.pp_link_factor)
        self.stage = host.rank % self.stages
        self.layers = job.layers + job.extra_layers.get(self.stage, 0)
        self.model = Model(job, host, self.dp, job.heavy_stage.get(self.stage, 1))
        self.reducer = Reducer(job, host, self.dp) if self.dp and job.bucket_mb else None
        if self.reducer:
            self.model.on_gradient = lambda share: self.reducer.add(share * job.layer_mb)
        self.sending = {}

    def step(self):
        job, model, count = self.job, self.model, self.job.micro_batches
        if self.stage in (0, self.stages - 1):
            model.load_batch()
        warmup = min(self.stages - 1 - self.stage, count)
        for batch in range(warmup):
            self._exchange(RECV_F=batch)
            self._forward(batch)
            self._exchange(SEND_F=batch)
        if warmup < count:
            self._exchange(RECV_F=warmup)
        for batch in range(warmup, count):
            self._forward(batch)
            # Both neighbours take the forward transfer first, or each would wait for the other.
            self._exchange(SEND_F=batch, RECV_B=batch - warmup)
            self._backward(batch - warmup)
            following = {"RECV_F": batch + 1} if batch + 1 < count else {}
            self._exchange(**following, SEND_B=batch - warmup)
        for batch in range(count - warmup, count):
            self._exchange(RECV_B=batch)
            self._backward(batch)
            self._exchange(SEND_B=batch)
        while self.sending:
            self.host.wait(self.sending.popitem()[1])
        model.metrics(late=False)
        reduced = None
        if self.dp and not self.reducer:
            size = round(self.layers * job.layer_mb * MB)
            reduced = self.dp.collective(job.gradient_collective, size, async_op=True)
        model.metrics(late=True)
        if self.reducer:
            self.reducer.wait()
        elif reduced:
            self.host.wait(reduced)
        model.finish_step(self.layers)

    def _forward(self, batch):
        with self._action("F", batch), self.model.label("forward"):
            for layer in range(self.layers):
                self.model.forward_layer(layer)
            if self.stage == self.stages - 1:
                self.model.loss()

    def _backward(self, batch):
        if self.reducer:
            self.reducer.syncs = batch == self.job.micro_batches - 1
        with self._action("B", batch), self.model.backward():
            for _ in range(self.layers):
                self.model.backward_layer()
            if self.reducer:
                self.reducer.flush()

    def _exchange(self, **actions):
        """Posts transfers with one neighbour. Compute waits for a receive, and not for a send."""
        way = 1 if actions.keys() & {"SEND_F", "RECV_B"} else -1
        if not 0 <= self.stage + way < self.stages:
            return
        peer, size = self.host.rank + way, round(self.job.activation_mb * MB)
        kinds = {action: action[:4].lower() for action in actions}
        if self.job.batched:
            done = self.pp.batch([(kind, peer, size) for kind in kinds.values()])
            events = dict.fromkeys(kinds.values(), done)
        else:
            events = {}
            for action, batch in actions.items():
                with self._action(action, batch):
                    events[kinds[action]] = self.pp.transfer(kinds[action], peer, size)
        if "send" in events:
            self.sending[peer] = events["send"]
        if "recv" in events:
            self.host.wait(events["recv"])

    def _action(self, action, batch):
        self.host.work(10)
        name = f"PP:{self.stage}{action}{batch}"
        return self.host.range(name) if self.job.action_ranges else nullcontext()
