"""Which steps stand for the job without the profiler."""

import json

import pytest

from overlaptrace.profiling.in_job.step_timer import StepTimer
from tests.traces import cli, simple


@pytest.mark.parametrize(
    ("before", "after", "cuda", "expected"),
    [
        ([10, 10, 10], [12, 12, 12], True, 10),
        ([900, 800, 10], [12, 12, 12], True, 12),
        ([], [12, 12, 12], True, 12),
        ([10], [], True, 10),
        ([10, 10, 10], [12, 12, 12], False, 12),
    ],
)
def test_on_cuda_the_steps_after_the_capture_may_be_slowed(before, after, cuda, expected):
    timer = StepTimer()
    timer.before += before
    timer.after += after
    assert timer.medians(cuda=cuda)["unprofiled_step_ns"] == expected


@pytest.mark.parametrize(
    ("before", "said"),
    [
        (10**7, "10.0 ms before the capture, and 12.0 ms after it with CUPTI still attached"),
        (None, "after the capture, with CUPTI still attached, so it may be too long"),
    ],
)
def test_the_figures_say_when_it_was_timed(tmp_path, before, said):
    simple().write(tmp_path / "launch-0/rank-0.json")
    overhead = {"profiled_step_ns": 15 * 10**6, "unprofiled_step_ns": before or 12 * 10**6}
    overhead |= {"step_before_capture_ns": before, "step_after_capture_ns": 12 * 10**6}
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 1, "overhead": overhead}))
    assert said in " ".join(cli("analyze", tmp_path).stdout.split())
