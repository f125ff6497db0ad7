"""A server that decodes with CUDA graphs."""

from dataclasses import dataclass

from tests.simulator.host import Group
from tests.simulator.training import GEMM, MB, REDUCE, Job, Model, launch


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
