"""Subfolders are pooled as launches only if their traces do the same work."""

import pytest

import overlaptrace
from overlaptrace import InputError
from tests.traces import ALL_GATHER, ALL_REDUCE, GEMM, Builder, message


def job(
    path,
    *,
    pid,
    gemms=4,
    calls=2,
    size=4000,
    kernel=ALL_REDUCE,
    slowdown=1,
    logs_at=None,
    issued_at=50,
):
    builder = Builder(pid=pid)
    for step in range(4):
        at = 10_000 * step
        builder.step(step, at, at + 100)
        for number in range(gemms):
            begin = at + 200 * number + 200
            builder.kernel(GEMM, begin, begin + 50 * slowdown, launch=at + 10 + number)
        names = [kernel] * calls + [ALL_GATHER] * (step == logs_at)
        for number, name in enumerate(names):
            begin = at + 200 * number + 5000
            sizes = message("allreduce" if name == ALL_REDUCE else "allgather", size)
            builder.kernel(
                name, begin, begin + 50 * slowdown, launch=at + issued_at + number, args=sizes
            )
    return builder.write(path / "trace.json")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"size": 8000}, r"all_reduce bytes in a step"),
        ({"calls": 4, "size": 2000}, r"all_reduce calls in a step \(2 and 4\)"),
        ({"kernel": ALL_GATHER}, "whether they call all_gather"),
        ({"issued_at": 0}, r"when they launch all_reduce \(after 100 % and 0 %"),
        ({"gemms": 8}, r"their compute kernels or operators in a step \(4 and 8\)"),
    ],
)
def test_unlike_runs_are_refused_by_name(tmp_path, change, named):
    job(tmp_path / "a", pid=1)
    job(tmp_path / "b", pid=2)
    job(tmp_path / "c", pid=3, **change)
    with pytest.raises(InputError, match=rf"b/trace.json and .*c/trace.json differ in {named}"):
        overlaptrace.analyze(tmp_path)


@pytest.mark.parametrize("change", [{"slowdown": 3}, {"size": 4100}, {"logs_at": 2}])
def test_launches_of_one_job_may_differ_in_time_and_a_little_in_traffic(tmp_path, change):
    job(tmp_path / "a", pid=1)
    job(tmp_path / "b", pid=2, **change)
    assert overlaptrace.analyze(tmp_path).summary.launches == 2


def test_folders_that_are_named_as_launches_are_taken_at_their_word(tmp_path):
    job(tmp_path / "launch-0", pid=1)
    job(tmp_path / "launch-1", pid=2, calls=5)
    assert overlaptrace.analyze(tmp_path).summary.launches == 2


@pytest.mark.slow
def test_a_real_before_and_after(tmp_path, real_traces):
    for name in ("before", "small_buckets"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "t.sqlite").symlink_to(real_traces / f"nsight/ddp_h100_{name}.sqlite")
    with pytest.raises(InputError, match="differ in all_reduce calls"):
        overlaptrace.analyze(tmp_path)
