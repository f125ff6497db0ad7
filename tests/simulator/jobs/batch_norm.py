"""DDP with batch normalisation, local or as torch.nn.SyncBatchNorm."""

from dataclasses import dataclass

from tests.simulator.distributed import ProcessGroup
from tests.simulator.jobs.data_parallel import Bucketed, data_parallel_step
from tests.simulator.training import BLOCKS, NORM, REDUCE, Model, autograd_node, launch

_KERNEL = "void at::native::batch_norm_{}_kernel<c10::BFloat16, float, int>(PackedTensorAccessor)"
_CAT = "void at::native::(anonymous namespace)::CatArrayBatchedCopy<float, unsigned int, 1>(float*)"
_FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float> >(int)"
_INDEX = "void at::native::index_elementwise_kernel<128, 4, at::native::gpu_index_kernel>(long)"
_CHANNEL_BYTES = 4 * 512


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Bucketed):
    synced: bool = True
    """Gathers each norm's statistics in the forward pass, and all-reduces in the backward pass."""
    masks: bool = False
    """Leaves out ranks with an empty batch, as torch does outside a CUDA graph's capture. Indexing
    by a mask makes the host wait for the GPU."""

    def prepare(self, host):
        return data_parallel_step(_Normalised(self, host, ProcessGroup(host, host.world)))


class _Normalised(Model):
    def forward_operator(self, operator):
        if operator is not NORM:
            super().forward_operator(operator)
            return
        with self.host.op("SyncBatchNorm" if self.job.synced else "aten::batch_norm"):
            self.compute("aten::batch_norm_stats", _KERNEL.format("collect_statistics"), 20)
            if self.job.synced:
                self._gather_statistics()
            self.compute("aten::batch_norm_elemt", _KERNEL.format("transform_input"), 20)

    def backward_layer(self):
        host = self.host
        norm_node = "SyncBatchNormBackward" if self.job.synced else "NativeBatchNormBackward0"
        for operators in reversed(BLOCKS.values()):
            for operator in reversed(operators[1:]):
                self.backward_node(operator, operators)
            with autograd_node(host, norm_node), host.op(norm_node):
                self._backward("backward_reduce")
                if self.job.synced:
                    launch(host, "aten::cat", _CAT, 2, grid=2)
                    self.replicas.collective("all_reduce", 2 * _CHANNEL_BYTES)
                self._backward("backward_elemt")

    def _backward(self, part):
        self.compute(f"aten::batch_norm_{part}", _KERNEL.format(part), 35)

    def _gather_statistics(self):
        host = self.host
        launch(host, "aten::fill_", _FILL, 1, grid=1)
        launch(host, "aten::cat", _CAT, 2, grid=3)
        self.replicas.collective("all_gather", (2 * _CHANNEL_BYTES + 4) * self.job.ranks)
        for _ in range(3 * self.job.masks):
            with host.op("aten::index"):
                with host.op("aten::nonzero"):
                    host.work(8)
                    host.launch(REDUCE, 2, grid=1)
                    host.copy("DtoH", 4)
                    host.synchronize_stream()
                host.work(8)
                host.launch(_INDEX, 2, grid=1)
        merge = _KERNEL.format("reduce_statistics")
        launch(host, "aten::batch_norm_gather_stats_with_counts", merge, 3, grid=2)
