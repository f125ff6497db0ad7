"""Stands in for torch in jobs that test launching, since torch takes seconds to import.

It has what the recorder and the tests' scripts call, so all of overlaptrace's own code runs as it
does in a real job. Operators compute nothing, and take a fixed time on the profiler's own clock.
Tests marked `real_torch` check that the recorder also fits the real one.
"""

import math
import sys
from types import ModuleType, SimpleNamespace

from torch import distributed, profiler, version  # noqa: F401

__version__ = "2.13.0+stand.in"
PRODUCT_US = 1000


class OutOfMemoryError(RuntimeError):
    pass


class Tensor:
    def __init__(self, *shape, **options):
        self.shape, self.nbytes, self.grad = shape, 4 * math.prod(shape), self

    def __matmul__(self, other):
        profiler.operator("aten::dot" if len(self.shape) == 1 else "aten::mm", PRODUCT_US)
        return self

    def backward(self):
        autograd.Variable._execution_engine.run_backward()


ones = zeros = Tensor
_step_hooks = []


class _Optimizer:
    def __init__(self, parameters, lr):
        pass

    def step(self):
        for hook in list(_step_hooks):
            hook(self)


def _add_step_hook(hook):
    _step_hooks.append(hook)
    return SimpleNamespace(remove=lambda: _step_hooks.remove(hook))


def _nothing(*arguments):
    pass


def _module(name, **members):
    module = sys.modules[f"torch.{name}"] = ModuleType(f"torch.{name}")
    vars(module).update(members)
    return module


def device(kind):
    return SimpleNamespace(type=kind)


class _Engine:
    run_backward = _nothing


_C = SimpleNamespace(
    _ImperativeEngine=_Engine,
    _profiler=SimpleNamespace(_ExperimentalConfig=dict),
    _autograd=SimpleNamespace(
        _record_function_with_args_enter=profiler.begin_range,
        _record_function_with_args_exit=profiler.end_range,
        _enable_record_function=_nothing,
    ),
)
amp = SimpleNamespace(GradScaler=SimpleNamespace(step=_nothing))
autograd = SimpleNamespace(
    Variable=SimpleNamespace(_execution_engine=_Engine()), profiler=profiler.state
)
compiler = SimpleNamespace(is_compiling=_nothing)
cuda = SimpleNamespace(
    is_initialized=lambda: False, CUDAGraph=SimpleNamespace(capture_end=_nothing, replay=_nothing)
)
library = SimpleNamespace()
optim = SimpleNamespace(SGD=_Optimizer)
utils = SimpleNamespace(data=SimpleNamespace(get_worker_info=_nothing))
_module(
    "_C._distributed_c10d",
    FileStore=lambda path, ranks: path,
    **dict.fromkeys(["PrefixStore", "Store", "TCPStore"]),
)
_module("nn.modules.module", register_module_forward_pre_hook=None)
_module(
    "optim.optimizer",
    register_optimizer_step_pre_hook=_add_step_hook,
    register_optimizer_step_post_hook=_add_step_hook,
)
