"""FSDP2."""

from dataclasses import dataclass

from tests.simulator.distributed import ProcessGroup
from tests.simulator.host import Group
from tests.simulator.jobs.data_parallel import COPY_US_PER_MB
from tests.simulator.training import MB, Job, Model, autograd_node, launch

_COPY_IN = "void at::native::(anonymous namespace)::multi_tensor_apply_kernel<Copy<float> >(int)"
_COPY_OUT = "void at::native::detail::split_with_sizes_copy_out_contiguous_no_cast_kernel(char**)"
_CHUNK_CAT = "void at::native::detail::chunk_cat_cuda_kernel<c10::BFloat16>(c10::BFloat16**)"


@dataclass(frozen=True, kw_only=True)
class FSDP(Job):
    """FSDP2, with each layer a unit."""

    prefetch: bool = True
    """Without it, a layer's all-gather is ordered after the compute before it, in both passes."""
    backward_prefetch: bool = True
    """Without it, `prefetch` applies only to the forward pass."""
    accumulate: int = 1
    """Micro-batches in a step."""
    no_sync: bool = False
    """Reduces only the gradients of the last of them."""
    gradient_factor: float = 1.0
    """How much larger gradients are than weights: 2 if they are reduced in float32."""
    reduce_group: bool = False
    """Gives the reduce-scatters a process group, and so a communicator, of their own."""
    offload: str | None = None
    """A copy ahead of each gather, on its stream: "HtoD" fetches the shard that is to be gathered,
    and "DtoH" puts away something that the gather does not need."""
    offload_mb: float = 24.0
    offload_stream: bool = False
    """Gives those copies a stream of their own."""

    def prepare(self, host):
        return _FullyShard(self, host).step


class _FullyShard:
    def __init__(self, job, host):
        self.job, self.host, self.group = job, host, ProcessGroup(host, host.world)
        self.model = Model(job, host, self.group)
        self.size, self.copy_us = round(job.layer_mb * MB), COPY_US_PER_MB * job.layer_mb
        self.copy_in_stream, self.gather_stream, self.reduce_stream = (
            host.new_stream() for _ in range(3)
        )
        self.offload_stream = host.new_stream() if job.offload_stream else self.gather_stream
        self.reduce_group = self.group
        if job.reduce_group:
            self.reduce_group = ProcessGroup(host, Group("1", "undefined", host.world.ranks))
        self.gathering, self.reduced = {}, None

    def step(self):
        job = self.job
        for number in range(job.accumulate):
            self._micro_batch(syncs=number == job.accumulate - 1 or not job.no_sync)
        self.model.finish_step(job.layers, 1 / job.ranks)

    def _micro_batch(self, syncs):
        job, host, model = self.job, self.host, self.model
        model.load_batch()
        with model.label("forward"):
            self._forward()
        model.loss()
        model.metrics(late=False)
        with model.backward():
            for layer in reversed(range(job.layers)):
                self._pre_backward(layer)
                model.backward_layer()
                self._post_backward(layer, syncs)
            model.metrics(late=True)
            with host.range("FSDP::root_post_backward_callback"):
                if self.reduced is not None:
                    host.wait(self.reduced)
                self.reduced = None

    def _forward(self):
        host, copied_out = self.host, None
        with host.range("FSDP::root_pre_forward"):
            self._hold_gathers(host.record())
        for layer in range(self.job.layers):
            with self._range("pre_forward", layer):
                self._gather(layer, self.job.prefetch)
                # Only the last but one layer's buffer is freed, so a gather runs a layer ahead.
                self._hold_gathers(copied_out)
                copied_out = self._copy_out(layer)
            self.model.forward_layer(layer)
            with self._range("post_forward", layer):
                host.work(25)
        self._hold_gathers(copied_out)

    def _pre_backward(self, layer):
        prefetch = self.job.prefetch and self.job.backward_prefetch
        with autograd_node(self.host, "AddBackward0"), self._range("pre_backward", layer):
            if layer not in self.gathering:
                self._gather(layer, prefetch)
            self._hold_gathers(self._copy_out(layer))
            if prefetch and layer:
                with self.host.range(f"FSDP::backward_prefetch for layers.{layer - 1}"):
                    self._gather(layer - 1, prefetch)

    def _post_backward(self, layer, syncs):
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
                if not syncs:
                    return
                copied_in = host.record()
                with host.on_stream(self.reduce_stream):
                    host.wait(copied_in)
                    size = round(self.size * self.job.gradient_factor)
                    self.reduce_group.collective("reduce_scatter", size)
                    self.reduced = host.record()

    def _gather(self, layer, prefetch):
        host = self.host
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
                if self.job.offload:
                    self._offload()
                self.group.collective("all_gather", self.size)
                self.gathering[layer] = host.record()

    def _offload(self):
        host, job = self.host, self.job
        with host.on_stream(self.offload_stream):
            with host.op("aten::copy_"):
                host.work(10)
                host.copy(job.offload, round(job.offload_mb * MB))
            fetched = host.record() if job.offload_stream and job.offload == "HtoD" else None
        if fetched is not None:
            host.wait(fetched)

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
