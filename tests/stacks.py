"""Builds small traces with Python stacks, as torch.profiler and `record --stacks` write them."""

from tests.traces import Builder

AUTOGRAD = 51
NODE = "autograd::engine::evaluate_function: "


class Stacked(Builder):
    def frame(self, name, start, end, thread=None):
        return self.event("python_function", name, start, end, tid=thread)

    def module(self, name, start, end, thread=None):
        return self.frame(f"nn.Module: {name}", start, end, thread)

    def line(self, source, start, end, thread=None):
        return self.frame(f"overlaptrace:source {source}", start, end, thread)

    def path(self, module, start, end, thread=None):
        return self.frame(f"overlaptrace:module {module}", start, end, thread)

    def forward(self, number, start, thread=None):
        args = {"Sequence number": number, "Fwd thread id": 0}
        return self.event("cpu_op", "aten::mm", start, start + 1, tid=thread, args=args)

    def node(self, number, start, end, *, made_by=1, name="MmBackward0", after_a_hook=False):
        """The engine's range and the node's own. The first has no number if a hook ran first."""
        args = {"Sequence number": number, "Fwd thread id": made_by}
        self.event(
            "cpu_op", NODE + name, start, end, tid=AUTOGRAD, args={} if after_a_hook else args
        )
        own_start = end - 2 if after_a_hook else start + 1
        return self.event("cpu_op", name, own_start, end - 1, tid=AUTOGRAD, args=args)

    def accumulate(self, start, end):
        self.op(NODE + "torch::autograd::AccumulateGrad", start, end, AUTOGRAD)
        return self.op("torch::autograd::AccumulateGrad", start + 1, start + 2, AUTOGRAD)

    def launch(self, time, thread=None):
        return self.kernel("kernel", 10_000 + time, 10_001 + time, launch=time, thread=thread)
