"""Runs a workload from the same random numbers on any device, and collects what it computed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from reference_workloads.runtime import Handle, Workload
from tests.workloads.cases import Case

Outcome = dict[str, Tensor]


def workload_of(case: Case) -> Workload[Any]:
    workload: Workload[Any] = resolve_name(f"reference_workloads.{case.module}:WORKLOAD")
    return workload


def build(
    case: Case, variant: str, device: torch.device
) -> AbstractContextManager[Callable[[], object]]:
    """`Workload.build`, with the same settings on either device and no emulated link."""
    workload = workload_of(case)
    return workload.build(variant, workload.defaults("cpu") | dict(case.settings), device, None)


def run_steps(case: Case, variant: str, device: torch.device, steps: int = 2) -> Outcome:
    """What each step returned, and the last gradient of every parameter, on the CPU."""
    with _built_alike(case, variant, device) as (step, parameters):
        # torch.autograd.grad leaves nothing in `grad`.
        hooked: dict[int, Tensor] = {}
        for index, parameter in enumerate(parameters):
            parameter.register_hook(partial(hooked.__setitem__, index))
        # Nothing is read until the end, since a wait of the host could hide a missing one.
        results = {f"step {number}": step() for number in range(steps)}
        for index, parameter in enumerate(parameters):
            gradient = hooked.get(index) if parameter.grad is None else parameter.grad
            results[f"gradient {index}"] = gradient
        return {name: tensor.detach().float().cpu() for name, tensor in _flatten("", results)}


def largest_error(got: Outcome, expected: Outcome) -> tuple[float, str]:
    """The largest difference as a share of the expected tensor's norm, and that tensor's name."""
    if unmatched := got.keys() ^ expected.keys():
        return float("inf"), min(unmatched)
    errors = []
    for name, tensor in expected.items():
        error = (got[name] - tensor).norm() / tensor.norm().clamp(min=1e-30)
        errors.append((error.nan_to_num(torch.inf, torch.inf).item(), name))
    return max(errors)


@contextmanager
def _built_alike(
    case: Case, variant: str, device: torch.device
) -> Iterator[tuple[Callable[[], object], list[nn.Parameter]]]:
    parameters: list[nn.Parameter] = []
    watch = nn.modules.module.register_module_parameter_registration_hook
    with ExitStack() as stack:
        with watch(lambda module, name, parameter: parameters.append(parameter)), _DrawOnCpu():
            step = stack.enter_context(build(case, variant, device))
        yield step, parameters


class _DrawOnCpu(TorchDispatchMode):
    """CUDA's generators give other numbers from the same seed, so draw on the CPU and copy."""

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[int, torch.Generator] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        if kwargs.get("generator") is not None:
            seed = kwargs["generator"].initial_seed()
            kwargs["generator"] = self._generators.setdefault(
                seed, torch.Generator().manual_seed(seed)
            )
        if isinstance(args[0], Tensor):  # In place, as in normal_.
            drawn = torch.empty(args[0].shape, dtype=args[0].dtype, device="cpu")
            args[0].copy_(operator(drawn, *args[1:], **kwargs))
            return args[0]
        device, kwargs["device"] = kwargs.get("device"), torch.device("cpu")
        return operator(*args, **kwargs).to(device)


def _flatten(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name.strip(), value
    elif isinstance(value, Handle):
        yield from _flatten(name, value.result())
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{name} {key}", item)
