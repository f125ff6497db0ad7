"""A small job for gate_real_one_launch.py, with four ways to make its step longer by `cost_ms`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.nn import functional

LINK_RATE = 50e6
SINE_ELEMENTS = 1 << 20
_LAYERS, _TOKENS, _HIDDEN = 8, 512, 768


class FourChanges:
    summary = "Layers of several operators, with an all-reduce hidden beside them."
    variants = {
        "base": "Nothing is changed.",
        "unchanged": "The same again.",
        "new-call": "One more all-reduce, which blocks.",
        "lost-overlap": "The layers wait for the all-reduce.",
        "slower-kernel": "One operator has more to do.",
        "host-stall": "The host sleeps.",
    }
    setting_help = {
        "cost_ms": "What each change adds to a step.",
        "sine_ms": "What the operator that gets slower takes in the base.",
    }

    def defaults(self, device: str) -> dict[str, float]:
        return {"cost_ms": 10.0, "sine_ms": 10.0}

    @contextmanager
    def build(
        self, variant: str, settings: dict, device: torch.device, link_rate: float | None
    ) -> Iterator[Callable[[], None]]:
        cost_s = settings["cost_ms"] / 1000
        # Between two ranks, an all-reduce sends its own size.
        gradient = torch.zeros(round(cost_s * LINK_RATE / 4))
        inputs, weight = torch.randn(_TOKENS, _HIDDEN), torch.randn(_HIDDEN, _HIDDEN) / 32
        more = settings["cost_ms"] / settings["sine_ms"] * (variant == "slower-kernel")
        angles = torch.rand(round(SINE_ELEMENTS * (1 + more)), dtype=torch.float64)
        sines, loss = torch.empty_like(angles), torch.zeros(1)

        def step() -> None:
            transfer = dist.all_reduce(gradient, async_op=True)
            if variant == "lost-overlap":
                transfer.wait()
            hidden = inputs
            for _ in range(_LAYERS):
                mixed = functional.gelu(functional.layer_norm(hidden, (_HIDDEN,)) @ weight)
                hidden = hidden + mixed.softmax(-1) * mixed.tanh()
            torch.sin(angles, out=sines)
            transfer.wait()
            if variant == "host-stall":
                time.sleep(cost_s)
            dist.all_reduce(loss)
            if variant == "new-call":
                dist.all_reduce(gradient)

        yield step


WORKLOAD = FourChanges()
