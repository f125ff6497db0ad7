"""DDP whose passes are compiled, or replayed as CUDA graphs."""

from contextlib import contextmanager
from dataclasses import dataclass

from tests.simulator.distributed import ProcessGroup
from tests.simulator.jobs.data_parallel import COPY_US_PER_MB, Bucketed, Reducer, data_parallel_step
from tests.simulator.training import ADD, BLOCKS, MUL, Model, autograd_node

_OPERATORS = [operator for block in BLOCKS.values() for operator in block]


@dataclass(frozen=True, kw_only=True)
class Compiled(Bucketed):
    """torch.compile. Autograd sees a graph's gradients only once all of the graph has run."""

    by_block: bool = False
    """Compiles each layer, and not the whole model."""

    def prepare(self, host):
        return data_parallel_step(_Compiled(self, host, ProcessGroup(host, host.world)))


class _Compiled(Model):
    def forward_pass(self):
        host = self.host
        for layers in self._graphs():
            with host.op("TorchDynamo Cache Lookup"):
                host.work(15)
            with host.op("Torch-Compiled Region: 0/0"), self._call("CompiledFunction"):
                for layer in layers:
                    self.forward_layer(layer)

    def backward_pass(self):
        for layers in self._graphs():
            operators, node = _OPERATORS[::-1] * len(layers), "CompiledFunctionBackward"
            with autograd_node(self.host, node), self._call(node):
                for operator in operators:
                    self.backward_operator(operator, None)
            for operator in operators:
                self.accumulate_gradient(operator)

    def compute(self, op, kernel, us):
        """Inductor calls libraries for GEMMs and attention, and writes the other kernels itself."""
        if "at::native" in kernel:
            op = kernel = f"triton_poi_fused_{op.removeprefix('aten::')}_0"
        super().compute(op, kernel, us)

    def _graphs(self):
        layers = range(self.job.layers)
        return [[layer] for layer in layers] if self.job.by_block else [layers]

    @contextmanager
    def _call(self, function):
        with self.host.op(function):
            self.host.work(20)
            with self.host.range("## Call CompiledFxGraph None ##"):
                yield


@dataclass(frozen=True, kw_only=True)
class Graphed(Bucketed):
    """DDP's kernels, with a CUDA graph for each pass. The buckets are reduced after the second."""

    def prepare(self, host):
        group = ProcessGroup(host, host.world)
        model, reducer = Model(self, host, group), Reducer(self, host, group)

        def forward():
            for block in list(BLOCKS.values()) * self.layers:
                for operator in block:
                    model.captured(operator.kernel, operator.us)
                model.captured(ADD, 20)

        def backward():
            for operator in _OPERATORS[::-1] * self.layers:
                for _, kernel, us in operator.backward:
                    model.captured(kernel, us)
                if operator.weights:
                    host.launch(MUL, 2 + COPY_US_PER_MB * operator.weights * self.layer_mb)

        def step():
            model.load_batch()
            with host.op("Graphed"), host.graph():
                forward()
            model.loss()
            with model.backward():
                with autograd_node(host, "GraphedBackward"), host.graph():
                    backward()
                for _ in range(self.layers):
                    reducer.add(self.layer_mb)
                reducer.flush()
                reducer.wait()
            model.finish_step(self.layers)

        return step
