"""Captures a job, then runs it with each change that `predict` will be asked about.

    host     [ prepare 10 ms ]
    compute                   [ 8 kernels of 1 ms ][sum]
    side                      [ 6 ms         ]

Doubling the side kernel costs 4 ms and not 6, which only a replay of the dependencies can tell.
The kernels are stalls, since those alone can be doubled exactly and do not slow each other.
"""

import json
import time
from statistics import mean

import pytest
import torch

import overlaptrace
from reference_workloads.runtime import Runtime, label
from tests.gpu.capture import capture, stall
from tests.workloads.ranks import run_on_new_ranks

# Seconds of the host's work, and of the side kernel.
_VERSIONS = {"before": (0.01, 0.006), "longer-kernel": (0.01, 0.012), "faster-host": (0.005, 0.006)}
_CHANGES = {"longer-kernel": {"scale": "side_kernel=2"}, "faster-host": {"host": "2x"}}
_STEPS = 10


@pytest.fixture(scope="module")
def reruns(request, capture_once):
    def make(folder):
        run_on_new_ranks(_capture_versions, 1, folder, device=request.getfixturevalue("device"))

    return capture_once("rerun", make)


def test_each_version_is_captured(reruns, note):
    step_ns = json.loads((reruns / "steps.json").read_text())
    note(", ".join(f"{name} {time / 1e6:.2f} ms" for name, time in step_ns.items()))
    assert {path.parent.name for path in reruns.glob("*/rank-0.json.gz")} == set(_VERSIONS)


@pytest.mark.parametrize("rerun", _CHANGES)
def test_predict_foresees_the_rerun(reruns, rerun, installed, note):
    step_ns = json.loads((reruns / "steps.json").read_text())
    prediction = overlaptrace.predict(reruns / "before", **_CHANGES[rerun])
    assert_close_to_rerun(prediction, step_ns["before"], step_ns[rerun], note)


def assert_close_to_rerun(prediction, before_ns, after_ns, note):
    """The prediction, made from the first capture alone, against the job's own clock."""
    note(
        f"step {before_ns / 1e6:.2f} to {after_ns / 1e6:.2f} ms; predicted "
        f"{prediction.replayed_step_ns / 1e6:.2f} to {prediction.predicted_step_ns / 1e6:.2f}"
    )
    assert prediction.replayed_step_ns == pytest.approx(before_ns, rel=0.05), "the replay"
    assert prediction.gain_ns == pytest.approx(before_ns - after_ns, rel=0.25), "the gain"


def _capture_versions(device, folder):
    step_ns = {}
    with Runtime(device) as runtime:
        side = runtime.stream("side")
        for name, (host_s, side_s) in _VERSIONS.items():
            step = _make_step(device, runtime, side, host_s, side_s)
            for _ in range(_STEPS):  # Stalls count cycles, so let the GPU's clock settle.
                step()
            step_ns[name] = mean(capture(device, step, _STEPS, folder / name))
    (folder / "steps.json").write_text(json.dumps(step_ns))


def _make_step(device, runtime, side, host_s, side_s):
    values = torch.ones(1024, device=device)

    def step():
        with label("prepare"):
            end = time.perf_counter() + host_s
            while time.perf_counter() < end:
                pass
        side.wait_stream(runtime.main)
        with label("side_kernel"):
            side.compute("stall", stall, device, side_s)
        with label("main_kernels"):
            for _ in range(8):
                runtime.main.compute("stall", stall, device, 0.001)
        runtime.main.wait_stream(side)
        runtime.main.compute("sum", torch.sum, values).result().item()

    return step
