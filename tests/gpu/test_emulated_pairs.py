"""Captures jobs as an emulated rank, before and after one change, and holds `predict` to them.

The GPU, the host and their contention are real, so each pair is a true rerun.
"""

import json
import os
import time

import pytest
import torch

import overlaptrace
from overlaptrace.profiling.in_job.plan import EMULATION_VARIABLE
from tests.emulation.ranks import plan_at, run_emulated
from tests.gpu.capture import capture
from tests.gpu.cases import CASES, RERUNS

_WARM_UP_STEPS, _TIMED_STEPS, _CAPTURED_STEPS = 5, 10, 5


@pytest.fixture(scope="module")
def case(request, capture_once):
    """Gives the run folder of the named case, and its step without the profiler."""

    def folder_and_step(name):
        def make(folder):
            if not folder.exists():
                _, _, ranks, rate = CASES[name]
                device = request.getfixturevalue("device")
                run_emulated(_measure, plan_at(rate * 1e9, ranks), name, folder, device, alone=True)

        folder = capture_once(f"emulated/{name}", make)
        return folder, json.loads((folder / "manifest.json").read_text())["settings"]["step_ns"]

    return folder_and_step


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_captured(case, name, note):
    folder, step_ns = case(name)
    note(f"step {step_ns / 1e6:.2f} ms")
    assert (folder / "launch-0/rank-0.json.gz").is_file()


@pytest.mark.parametrize(("before", "change", "after"), RERUNS, ids=[each[2] for each in RERUNS])
def test_predict_foresees_the_emulated_rerun(case, before, change, after, installed, note):
    (folder, before_ns), (_, after_ns) = case(before), case(after)
    if overlaptrace.analyze(folder).source.device == "cpu":
        assert overlaptrace.predict(folder, **change).predicted_step_ns > 0
        pytest.skip("a CPU's steps drift by more than is asked")
    prediction = overlaptrace.predict(folder, unprofiled_step=before_ns, **change)
    note(
        f"step {before_ns / 1e6:.2f} to {after_ns / 1e6:.2f} ms; "
        f"predicted {prediction.predicted_step_ns / 1e6:.2f}"
    )
    assert prediction.predicted_step_ns == pytest.approx(after_ns, rel=0.03)


def _measure(_, name, folder, kind):
    """Times the steps before any profiler has run, since CUPTI stays attached."""
    from tests.gpu import jobs

    os.environ[EMULATION_VARIABLE] = "RANK=0"  # The reference workloads look for it.
    if kind == "cpu":
        jobs.GPU, jobs.DEVICE, jobs.HALF = False, "cpu", torch.float32
    device = torch.device(kind)
    job, arguments, ranks, rate = CASES[name]
    step = getattr(jobs, job)(**arguments)

    def run(steps):
        for _ in range(steps):
            step()
        getattr(torch, kind).synchronize()

    run(_WARM_UP_STEPS)
    started = time.perf_counter_ns()
    run(_TIMED_STEPS)
    step_ns = (time.perf_counter_ns() - started) // _TIMED_STEPS
    capture(device, step, _CAPTURED_STEPS, folder / "launch-0")
    emulation = {"world_size": ranks, "rank": 0, "links": [f"{rate}GB/s"], "link_digest": str(rate)}
    manifest = {"format_version": 1, "profiler": "torch", "variant": name, "emulation": emulation}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"settings": {"step_ns": step_ns}}))
    jobs.OPEN.close()
