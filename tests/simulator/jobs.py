"""The host programs of common kinds of job, with the ranges that PyTorch 2.13 writes for them."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from tests.simulator.distributed import ProcessGroup
from tests.simulator.host import Group
from tests.simulator.training import GEMM, MB, MUL, REDUCE, Job, Model, autograd_node, launch

_COPY_IN = "void at::native::(anonymous namespace)::multi_tensor_apply_kernel<Copy<float> >(int)"
_COPY_OUT = "void at::native::detail::split_with_sizes_copy_out_contiguous_no_cast_kernel(char**)"
_CHUNK_CAT = "void at::native::detail::chunk_cat_cuda_kernel<c10::BFloat16>(c10::BFloat16**)"
_COPY_US_PER_MB = 0.8


def _mesh(host, inner, inner_name, link_factor=1.0):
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


class _Reducer:
    """DDP's buckets: each is all-reduced as soon as its gradients are ready."""

    def __init__(self, host, group, layer_mb, bucket_mb):
        self._host, self._group = host, group
        self._layer_mb, self._bucket_mb = layer_mb, bucket_mb
        self._filled_mb, self._pending = 0, []

    def on_gradient(self, share):
        size_mb = share * self._layer_mb
        with self._host.op("torch::distributed::reducer::mul_out"):
            launch(self._host, "aten::mul", MUL, 2 + _COPY_US_PER_MB * size_mb)
        self._filled_mb += size_mb
        if self._filled_mb >= self._bucket_mb:
            self._reduce()

    def finish(self):
        if self._filled_mb:
            with autograd_node(self._host, "torch::autograd::AccumulateGrad"):
                self._reduce()
        for event in self._pending:
            self._host.work(5)
            self._host.wait(event)
        self._pending = []

    def _reduce(self):
        size, self._filled_mb = round(self._filled_mb * MB), 0
        self._pending.append(self._group.collective("all_reduce", size, async_op=True))


def _data_parallel_step(model, group, bucket_mb, share=1.0):
    job, host = model.job, model.host
    reducer = group and _Reducer(host, group, job.layer_mb * share, bucket_mb)
    if reducer:
        model.on_gradient = reducer.on_gradient

    def step():
        model.load_batch()
        wrapper = host.range("DistributedDataParallel.forward") if reducer else nullcontext()
        with model.label("forward"), wrapper:
            for layer in range(job.layers):
                model.forward_layer(layer)
        model.loss()
        with model.backward():
            for _ in range(job.layers):
                model.backward_layer()
            if reducer:
                reducer.finish()
        model.finish_step(job.layers, share)

    return step


@dataclass(frozen=True, kw_only=True)
class DDP(Job):
    bucket_mb: float = 25.0

    def prepare(self, host):
        return _data_parallel_step(
            Model(self, host), ProcessGroup(host, host.world), self.bucket_mb
        )


@dataclass(frozen=True, kw_only=True)
class TensorParallel(Job):
    """DTensor's tensor parallelism over neighbouring ranks, and DDP across those groups."""

    tp: int = 2
    activation_mb: float = 16.0
    tp_link_factor: float = 4.0
    bucket_mb: float = 25.0

    def prepare(self, host):
        tp, dp = _mesh(host, self.tp, "mesh_tp", self.tp_link_factor)
        model = Model(self, host)

        def all_reduce():
            with host.op("_c10d_functional::all_reduce"):
                done = tp.collective("all_reduce", round(self.activation_mb * MB), async_op=True)
            host.work(5)
            with host.op("_c10d_functional::wait_tensor"):
                host.wait(done)

        def forward():
            with host.op("Redistribute"):
                all_reduce()

        def backward():
            with autograd_node(host, "RedistributeBackward"), host.op("RedistributeBackward"):
                all_reduce()

        model.after_block, model.after_block_backward = forward, backward
        return _data_parallel_step(model, dp, self.bucket_mb, 1 / self.tp)


@dataclass(frozen=True, kw_only=True)
class FSDP(Job):
    """FSDP2, with each layer a unit."""

    prefetch: bool = True
    """Without it, a layer's all-gather is ordered after the compute before it, in both passes."""

    def prepare(self, host):
        return _FullyShard(self, host).step


class _FullyShard:
    def __init__(self, job, host):
        self.job, self.host, self.model = job, host, Model(job, host)
        self.group = ProcessGroup(host, host.world)
        self.size, self.copy_us = round(job.layer_mb * MB), _COPY_US_PER_MB * job.layer_mb
        self.copy_in_stream, self.gather_stream, self.reduce_stream = (
            host.new_stream() for _ in range(3)
        )
        self.gathering, self.reduced = {}, None

    def step(self):
        job, host, model = self.job, self.host, self.model
        model.load_batch()
        with model.label("forward"):
            self._forward()
        model.loss()
        with model.backward():
            for layer in reversed(range(job.layers)):
                self._pre_backward(layer)
                model.backward_layer()
                self._post_backward(layer)
            with host.range("FSDP::root_post_backward_callback"):
                host.wait(self.reduced)
                self.reduced = None
        model.finish_step(job.layers, 1 / job.ranks)

    def _forward(self):
        host, copied_out = self.host, None
        with host.range("FSDP::root_pre_forward"):
            self._hold_gathers(host.record())
        for layer in range(self.job.layers):
            with self._range("pre_forward", layer):
                self._gather(layer)
                # Only the last but one layer's buffer is freed, so a gather runs a layer ahead.
                self._hold_gathers(copied_out)
                copied_out = self._copy_out(layer)
            self.model.forward_layer(layer)
            with self._range("post_forward", layer):
                host.work(25)
        self._hold_gathers(copied_out)

    def _pre_backward(self, layer):
        with autograd_node(self.host, "AddBackward0"), self._range("pre_backward", layer):
            if layer not in self.gathering:
                self._gather(layer)
            self._hold_gathers(self._copy_out(layer))
            if self.job.prefetch and layer:
                with self.host.range(f"FSDP::backward_prefetch for layers.{layer - 1}"):
                    self._gather(layer - 1)

    def _post_backward(self, layer):
        host = self.host
        with autograd_node(host, "RegisterPostBackwardFunctionBackward"):
            for name in ("post_backward_accumulate", "post_backward_reshard"):
                with self._range(name, layer):
                    host.work(15)
            if self.reduced is not None:
                with self._range("post_backward_rs_wait", layer):
                    host.wait(self.reduced)
            with self._range("post_backward_reduce", layer):
                launch(host, "fsdp::chunk_cat", _CHUNK_CAT, self.copy_us)
                copied_in = host.record()
                with host.on_stream(self.reduce_stream):
                    host.wait(copied_in)
                    self.group.collective("reduce_scatter", self.size)
                    self.reduced = host.record()

    def _gather(self, layer):
        host, prefetch = self.host, self.job.prefetch
        with self._range("all_gather", layer):
            with host.on_stream(self.copy_in_stream if prefetch else host.stream):
                launch(
                    host, "fsdp::all_gather_copy_in", _COPY_IN, 3 + self.copy_us / self.job.ranks
                )
                copied_in = host.record() if prefetch else None
            if not prefetch:
                self.gathering[layer] = self.group.collective(
                    "all_gather", self.size, async_op=True
                )
                return
            with host.on_stream(self.gather_stream):
                host.wait(copied_in)
                self.group.collective("all_gather", self.size)
                self.gathering[layer] = host.record()

    def _copy_out(self, layer):
        host = self.host
        with self._range("all_gather_copy_out", layer):
            host.wait(self.gathering.pop(layer))
            launch(host, "fsdp::split_with_sizes_copy", _COPY_OUT, self.copy_us)
        return host.record()

    def _hold_gathers(self, event):
        if event is not None and self.job.prefetch:
            for stream in (self.copy_in_stream, self.gather_stream):
                with self.host.on_stream(stream):
                    self.host.wait(event)

    def _range(self, name, layer):
        return self.host.range(f"FSDP::{name} (layers.{layer})")


@dataclass(frozen=True, kw_only=True)
class Pipeline(Job):
    """The 1F1B schedule, with `layers` in each stage. Only the first and last stage load data."""

    layers: int = 2
    stages: int | None = None
    """By default every rank is one. With fewer, replicas all-reduce their gradients at the end."""
    micro_batches: int = 8
    activation_mb: float = 8.0
    heavy_stage: dict[int, float] = field(default_factory=dict)
    """For a stage, the factor by which its kernels are larger."""
    extra_layers: dict[int, int] = field(default_factory=dict)
    """For a stage, how many more layers it has."""
    batched: bool = False
    """Uses `batch_isend_irecv`, so a send and the receive that crosses it are one kernel."""
    action_ranges: bool = True
    """Writes ranges such as `PP:1F0`, as PyTorch's schedule runtime does and Schedule1F1B not."""

    def prepare(self, host):
        return _Stage(self, host).step


class _Stage:
    def __init__(self, job, host):
        self.job, self.host, self.stages = job, host, job.stages or job.ranks
        self.pp, self.dp = _mesh(host, self.stages, "mesh_pp")
        self.stage = host.rank % self.stages
        self.layers = job.layers + job.extra_layers.get(self.stage, 0)
        self.model = Model(job, host, job.heavy_stage.get(self.stage, 1))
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
        if self.dp is not None:
            size = round(self.layers * job.layer_mb * MB)
            self.host.wait(self.dp.collective("all_reduce", size, async_op=True))
        model.finish_step(self.layers)

    def _forward(self, batch):
        with self._action("F", batch), self.model.label("forward"):
            for layer in range(self.layers):
                self.model.forward_layer(layer)
            if self.stage == self.stages - 1:
                self.model.loss()

    def _backward(self, batch):
        with self._action("B", batch), self.model.backward():
            for _ in range(self.layers):
                self.model.backward_layer()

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


@dataclass(frozen=True, kw_only=True)
class Serving(Job):
    """Decoding, tensor-parallel over all ranks: one CUDA graph for each token, then sampling.

    A slow loader delays `prepare_inputs`, and a synchronisation cuts the graph in two.
    """

    layers: int = 12
    steps: int = 8
    compute_scale: float = 0.1
    activation_mb: float = 0.5

    def prepare(self, host):
        group = Group("1", "mesh_tp", range(self.ranks))
        host.groups.append(group)
        model = Model(self, host)
        if self.ranks > 1:
            size = round(self.activation_mb * MB)
            model.after_block = lambda: host.collective("all_reduce", group, size)
        cut = self.layers if self.sync_after_layer is None else self.sync_after_layer + 1

        def replay(layers):
            host.work(20)
            with host.graph():
                for _ in range(layers):
                    model.captured_layer()

        def step():
            with host.range("prepare_inputs"):
                host.work(250 + 1000 * self.slow_loader.get(host.rank, 0))
                with host.op("aten::copy_"):
                    host.copy("HtoD", 4096)
            with host.range("execute_model"):
                replay(cut)
                if cut < self.layers:
                    model.log_activations()
                    replay(self.layers - cut)
            with host.range("sample"):
                launch(host, "aten::linear", GEMM, 90)
                launch(host, "aten::argmax", REDUCE, 15, grid=32)
                with host.op("aten::to"), host.op("aten::_to_copy"), host.op("aten::copy_"):
                    host.copy("DtoH", 256, blocking=self.sync_each_step)
                host.work(60)

        return step
