"""What stacks cost the host: the CPU time of a training step that is nearly all host work.

Usage: python benchmarks/stacks.py
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import overlaptrace

_ROUNDS, _STEPS = 7, 8


def _training_step() -> Callable[[], None]:
    """Twelve transformer layers, so narrow that their arithmetic takes next to no time."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 12)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step() -> None:
        model(torch.ones(2, 4, 16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _cpu_seconds(work: Callable[[], None]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    step = _training_step()
    steps, saves, sizes = (defaultdict[str, list[float]](list) for _ in range(3))
    for _ in range(_ROUNDS):
        steps["no profiler"] += [_cpu_seconds(step) for _ in range(_STEPS)]
        for name, stacks in (("profiler", False), ("profiler and stacks", True)):
            with tempfile.TemporaryDirectory() as folder:
                with overlaptrace.capture(folder, skip=0, steps=_STEPS, stacks=stacks) as capture:
                    for _ in range(_STEPS):
                        steps[name].append(_cpu_seconds(step))
                        last_mark = _cpu_seconds(capture.step)
                saves[name].append(last_mark)
                sizes[name].append(sum(each.stat().st_size for each in Path(folder).glob("*/*")))
    for name, times in steps.items():
        line = f"{name}: {1e3 * statistics.median(times):.1f} ms a step"
        if name in saves:
            save, size = statistics.median(saves[name]), statistics.median(sizes[name])
            line += f"; {save:.1f} s to save {_STEPS} steps in {size / 1e6:.0f} MB"
        print(line)


if __name__ == "__main__":
    main()
