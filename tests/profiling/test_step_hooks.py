"""Where the steps of an unmodified loop are found to end."""

import gc
from contextlib import contextmanager

import nvtx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import overlaptrace
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.step_hooks import StepHooks
from tests.profiling.commands import named, steps_in


@contextmanager
def watched(**options):
    """Yields a log to which the loop adds what it does, and the hooks "end"."""
    log = []
    hooks = StepHooks(CapturePlan(**options), lambda: log.append("end"))
    try:
        yield log
    finally:
        hooks.remove()


def weight_and_optimizer():
    weight = torch.ones(2, requires_grad=True)
    return weight, torch.optim.SGD([weight], lr=0)


@pytest.mark.slow
@given(groups=st.integers(1, 40), micro_batches=st.integers(1, 3))
def test_a_step_for_each_parameter_group_is_one_iteration(groups, micro_batches):
    weight, optimizer = weight_and_optimizer()
    with watched() as log:
        for _ in range(4):
            for _ in range(micro_batches):
                weight.sum().backward()
            for _ in range(groups):
                log.append("step")
                optimizer.step()
    assert log.count("end") == 4
    # The first iteration shows how many groups there are.
    assert log[groups + 1 :] == (["step"] * groups + ["end"]) * 3


def test_iterations_with_changing_numbers_of_calls_are_all_counted():
    weight, optimizer = weight_and_optimizer()
    with watched() as log:
        for calls in (1, 3, 1, 2, 2, 1, 1):
            weight.sum().backward()
            for _ in range(calls):
                optimizer.step()
    assert log.count("end") == 7


def test_backward_passes_that_call_the_engine_itself_as_megatrons_do():
    """One ordinary pass comes first, as when torch.compile traces a function."""
    weight, optimizer = weight_and_optimizer()
    with watched() as log:
        weight.sum().backward()
        for _ in range(50):
            torch.autograd.Variable._execution_engine.run_backward(
                tensors=(weight.sum(),),
                grad_tensors=(torch.ones(()),),
                keep_graph=False,
                create_graph=False,
                inputs=(),
                allow_unreachable=True,
                accumulate_grad=True,
            )
            optimizer.step()
    assert log.count("end") == 50
    assert weight.grad.tolist() == [51, 51]


def test_an_optimiser_that_needs_no_backward_pass_ends_a_step_each_time():
    _, optimizer = weight_and_optimizer()
    with watched() as log:
        for _ in range(5):
            optimizer.step()
    assert log.count("end") == 5


def test_an_iteration_whose_step_the_grad_scaler_skips_still_ends():
    weight, optimizer = weight_and_optimizer()
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    with watched() as log:
        for factor in (torch.inf, 1, torch.inf, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            log.append("backward")
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 64 / 2**3
    assert log == ["backward", "end"] * 5


@pytest.fixture
def graph_capture(monkeypatch):
    """A context in which torch says that a CUDA graph is being captured."""
    capturing = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(capturing))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(capturing))

    class Graph:
        @contextmanager
        def capture(self):
            capturing.append(self)
            yield self
            capturing.clear()
            self.capture_end()

        def capture_end(self):
            pass

        def replay(self):
            pass

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    return lambda: Graph().capture()


def test_a_step_inside_a_cuda_graph_ends_with_each_replay_and_not_in_the_capture(graph_capture):
    weight, optimizer = weight_and_optimizer()
    with watched() as log:
        with graph_capture() as whole:
            weight.sum().backward()
            optimizer.step()
        assert log == []
        for _ in range(3):
            whole.replay()
    assert log == ["end"] * 3


def test_an_eager_optimiser_after_a_graph_of_the_backward_pass(graph_capture):
    weight, optimizer = weight_and_optimizer()
    with watched() as log:
        with graph_capture() as passes:
            weight.sum().backward()
        for _ in range(3):
            passes.replay()
            log.append("replayed")
            optimizer.step()
    assert log == ["replayed", "end"] * 3


def test_the_profiler_never_stops_inside_a_graph_capture(tmp_path, graph_capture):
    with overlaptrace.capture(tmp_path, skip=0, steps=1) as capture:
        with graph_capture():
            capture.step()
            assert torch.autograd.profiler._is_profiler_enabled
        capture.step()
    assert steps_in(tmp_path / "launch-0/rank-0.json") == [0]


def test_a_named_range_ends_a_step_and_the_optimiser_then_does_not():
    _, optimizer = weight_and_optimizer()
    with watched(step_range=r"^batch \d") as log:
        for number in range(3):
            with torch.profiler.record_function(f"batch {number}"):
                with torch.profiler.record_function("load batch 0"):
                    optimizer.step()
                log.append("inside")
    assert log == ["inside", "end"] * 3


def test_an_nvtx_range_ends_a_step(monkeypatch):
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda msg: 0)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: 0)
    with watched(step_range="decode") as log:
        for _ in range(2):
            with torch.cuda.nvtx.range("decode"):
                with torch.cuda.nvtx.range("attention"):
                    pass
                log.append("inside")
    assert log == ["inside", "end"] * 2


def _pushed(name):
    nvtx.push_range(message=name, domain="DeepSpeed")
    nvtx.push_range("inner")
    nvtx.pop_range()
    nvtx.pop_range(domain="DeepSpeed")


def _annotated(name):
    with nvtx.annotate(name), nvtx.annotate("inner"):
        pass


def _in_a_domain(name):
    nvtx.get_domain("acme").push_range(message=name)
    nvtx.get_domain("acme").pop_range()


def _overlapping(name):
    first, second = nvtx.start_range(name), nvtx.start_range("another")
    nvtx.end_range(first)
    nvtx.end_range(range_id=second)


@pytest.mark.parametrize(
    "make", [_pushed, _annotated, _in_a_domain, _overlapping, lambda n: nvtx.annotate(n)(int)()]
)
def test_a_range_of_the_nvtx_package_ends_a_step(make):
    with watched(step_range="decode") as log:
        for name in ("decode", "prefill", "decode"):
            make(name)
            log.append(name)
    make("decode")
    assert log == ["end", "decode", "prefill", "end", "decode"]


class Block(nn.Sequential):
    pass


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_named_module_ends_a_step_once_however_many_of_its_class_it_holds(wrap):
    model = wrap(Block(Block(nn.Identity()), Block(nn.Identity())))
    with watched(step_module="Block") as log:
        for _ in range(3):
            nn.Identity()(torch.ones(1))
            model(torch.ones(1))
            log.append("returned")
    assert log == ["end", "returned"] * 3


def test_garbage_collections_are_ranges_only_while_capturing(tmp_path):
    before = list(gc.callbacks)
    gc.disable()
    try:
        with overlaptrace.capture(tmp_path, skip=1, steps=2) as capture:
            for _ in range(4):
                gc.collect(0)
                capture.step()
    finally:
        gc.enable()
    assert len(named(tmp_path / "launch-0/rank-0.json", "python:gc")) == 2
    assert gc.callbacks == before
