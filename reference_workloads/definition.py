"""Turns a settings dataclass and a step builder into a workload that a runner can find.

The runner lists and checks a workload before it starts any rank. So that it need not spend seconds
importing torch, neither this module nor any workload's `workload.py` does.
"""

import copy
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import torch
    from _typeshed import DataclassInstance

    from reference_workloads.runtime import Runtime

T = TypeVar("T")
S = TypeVar("S", bound="DataclassInstance")

MXFP8_BLOCK = 32


def setting(default: T, description: str, *, cuda: T | None = None) -> T:
    """A field of a settings dataclass. `default` also holds on CUDA unless `cuda` is given."""
    metadata = {"help": description, "cpu": default, "cuda": default if cuda is None else cuda}
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def check_dtype(name: str) -> None:
    """Raise ValueError unless the workloads can compute in `torch.<name>`."""
    if name not in ("float32", "bfloat16"):
        raise ValueError(f"dtype must be float32 or bfloat16, not {name!r}")


def imported_on_call(function: str) -> Callable[..., Any]:
    """The function `module:name`, whose module is imported only when it is called."""
    return lambda *arguments: resolve_name(function)(*arguments)


@dataclass(frozen=True, kw_only=True)
class Workload(Generic[S]):
    """A workload on this runtime."""

    summary: str
    variants: Mapping[str, str]
    settings: type[S]
    make_step: Callable[[str, S, "Runtime"], Callable[[], object]]
    """(variant, settings, runtime) -> the function that enqueues one step."""
    validate: Callable[[str, S, int, str], None]
    """(variant, settings, ranks, device); raises ValueError."""
    link_rate: float
    baseline: str = "baseline"
    notes: Callable[[str], Sequence[str]] = field(default=lambda device: ())

    @property
    def setting_help(self) -> dict[str, str]:
        return {item.name: item.metadata["help"] for item in fields(self.settings)}

    def defaults(self, device: str) -> dict[str, Any]:
        return {item.name: copy.deepcopy(item.metadata[device]) for item in fields(self.settings)}

    def check(self, variant: str, settings: Mapping[str, Any], ranks: int, device: str) -> None:
        """Raise ValueError if this cannot run."""
        if variant not in self.variants:
            raise ValueError(f"unknown variant {variant!r}; use one of {', '.join(self.variants)}")
        self.validate(variant, self.parse(settings, device), ranks, device)

    def parse(self, settings: Mapping[str, Any], device: str) -> S:
        """The device's defaults with `settings` over them."""
        defaults = self.defaults(device)
        for key, value in settings.items():
            if key not in defaults:
                raise ValueError(f"unknown setting {key!r}; use one of {', '.join(defaults)}")
            expected = type(defaults[key])
            if type(value) is not expected and (type(value), expected) != (int, float):
                raise ValueError(f"{key} must be of type {expected.__name__}, not {value!r}")
        return self.settings(**{**defaults, **settings})

    @contextmanager
    def build(
        self,
        variant: str,
        settings: Mapping[str, Any],
        device: "torch.device",
        link_rate: float | None,
    ) -> Iterator[Callable[[], object]]:
        """Yield the function that runs one step. On a CPU the work is done when it returns."""
        from reference_workloads.runtime import Runtime

        with Runtime(device, link_rate) as runtime:
            self.check(variant, settings, runtime.world_size, device.type)
            enqueue_step = self.make_step(variant, self.parse(settings, device.type), runtime)

            def step() -> object:
                outcome = enqueue_step()
                runtime.join()
                return outcome

            # A full collection walks all of torch's objects, and stalls a step for 100 ms or more.
            gc.freeze()
            try:
                yield step
            finally:
                gc.unfreeze()
