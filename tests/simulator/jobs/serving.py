"""Servers: one that only decodes, and one that runs batches as vLLM and SGLang do."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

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


class Batch(NamedTuple):
    kind: str
    size: int
    """Tokens for a prefill, and else requests."""
    wait_ms: float = 0.0
    """How long the server has nothing to run before it."""
    stall_ms: float = 0.0
    """Host work in its preparation."""


def decodes(count, size=8):
    return (Batch("decode", size),) * count


@dataclass(frozen=True, kw_only=True)
class Server(Job):
    """Runs `batches` tensor-parallel over all ranks, inside the ranges that an engine writes.

    A prefill is eager and a decode is one CUDA graph. Sampling lies outside the engine's range.
    """

    batches: tuple[Batch, ...] = (
        *decodes(3),
        Batch("prefill", 4096),
        *decodes(4),
        Batch("prefill", 4096),
        *decodes(3),
    )
    batches_of: dict[int, tuple[Batch, ...]] = field(default_factory=dict)
    """For ranks with batches of their own, as under data-parallel attention."""
    engine: str = "sglang"
    """Or `vllm`; or `python`, for the functions of an SGLang that writes no ranges."""
    scheduler_ranges: bool = False
    overlap: bool = False
    """The host launches a step before it reads the result of the one before."""
    slower: dict[str, float] = field(default_factory=dict)
    """A factor on the GEMMs of a kind of step."""
    layers: int = 4
    mark_steps: bool = False

    def program(self, host):
        group, results = Group("1", "mesh_tp", range(self.ranks)), []
        host.groups.append(group)
        host.start_profiler()
        for number, batch in enumerate(self.batches_of.get(host.rank, self.batches)):
            if batch.wait_ms:
                host.synchronize()
                with self._scheduler(host, "get_next_batch_to_run"):
                    host.work(5)
                host.work(1000 * batch.wait_ms)
            with host.step(f"ProfilerStep#{number + 10}" if self.mark_steps else None):
                self._run(host, group, batch, self.batches[number])
                results.append(host.record())
                for result in results[-2:-1] if self.overlap else results[-1:]:
                    host.synchronize_event(result)
            host.work(30)
        host.synchronize()

    def step_ns(self, run, kind):
        """The true mean time from the end of one step on the GPU to the end of one of `kind`."""
        return fmean(
            after.done.time - before.done.time
            for host in run.hosts
            for (before, after), batch in zip(
                pairwise(host.last_rows), self.batches[1:], strict=True
            )
            if batch.kind == kind and not batch.wait_ms
        )

    def _run(self, host, group, batch, shared):
        def prepare():
            host.work(150 + 1000 * (batch.stall_ms + self.slow_loader.get(host.rank, 0)))
            with host.op("aten::copy_"):
                host.copy("HtoD", 4096)

        with self._scheduler(host, "get_next_batch_to_run"):
            host.work(40)
        with self._scheduler(host, "run_batch"):
            if self.engine != "vllm":
                prepare()
            if batch.kind == "verify":
                self._draft(host, "draft", batch)
            with self._forward_range(host, batch):
                if self.engine == "vllm":
                    prepare()
                with nullcontext() if batch.kind == "prefill" else host.graph():
                    self._forward(host, group, batch, shared)
            launch(host, "aten::argmax", REDUCE, 15, grid=32)
            if batch.kind == "verify":
                self._draft(host, "draft_extend", batch)
            with host.op("aten::copy_"):
                host.copy("DtoH", 256)

    def _forward(self, host, group, batch, shared):
        is_prefill = batch.kind == "prefill"
        us = {"prefill": batch.size, "idle": 5}.get(batch.kind, 200 + 2 * batch.size)
        for _ in range(2 * self.layers):
            host.work(10 * is_prefill)
            host.launch(GEMM, us * self.slower.get(batch.kind, 1))
            if self.ranks > 1:
                host.collective("all_reduce", group, 16384 * shared.size)

    def _draft(self, host, name, batch):
        with host.range(name), host.range(f"step[DRAFT bs={batch.size}]"):
            launch(host, "aten::linear", GEMM, 100)

    def _forward_range(self, host, batch):
        kind, size = batch.kind, batch.size
        if self.engine == "python":
            function = {"prefill": "forward_extend", "decode": "forward_decode"}[kind]
            name = f"sglang/srt/model_executor/model_runner.py(1): {function}"
            return host.range(name, category="python_function")
        if self.engine == "vllm":
            tokens = 4 * size if kind == "verify" else size
            context, generation = (
                (f"1({size})", "0(0)") if kind == "prefill" else ("0(0)", f"{size}({tokens})")
            )
            return host.range(f"execute_context_{context}_generation_{generation}")
        mode = f"EXTEND bs=1 toks={size}" if kind == "prefill" else f"{kind.upper()} bs={size}"
        return host.range(f"step[{mode}]")

    def _scheduler(self, host, stage):
        if self.engine == "python":
            name = f"sglang/srt/managers/scheduler.py(1): {stage}"
            return host.range(name, category="python_function")
        return host.range(f"scheduler.{stage}") if self.scheduler_ranges else nullcontext()
