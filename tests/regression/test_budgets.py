"""Budgets of calls, bytes and order: exact where the job is, and never passed unchecked."""

import json
import random

import msgspec
import pytest

import overlaptrace
from overlaptrace.support.errors import InputError
from tests.regression.results import Step, analysis, gate, outcomes, steady
from tests.traces import COMM, GEMM, Builder, message

KERNELS = {
    "G": ("ncclDevKernel_AllGather_RING_LL", "allgather"),
    "S": ("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", "reduce_scatter"),
    "R": ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "allreduce"),
    "X": ("ncclDevKernel_SendRecv", "all_to_allv"),
}


@pytest.fixture
def traced(tmp_path):
    """An analysis of one launch. A step is a letter for each call, or pairs of letter and bytes."""
    names = (tmp_path / f"{number}.json" for number in range(1000))

    def make(steps, *, slowdown=1, reverse_streams=False):
        builder, length = Builder(0, 1), 1000 * slowdown
        for number, calls in enumerate(steps):
            start = number * length
            builder.range(f"ProfilerStep#{number}", start, start + length)
            builder.kernel(GEMM, start + 50, start + length - 10, launch=start + 1)
            for at, call in enumerate(calls):
                letter, size = (call, 8000) if isinstance(call, str) else call
                (kernel, collective), place = KERNELS[letter], 9 - at if reverse_streams else at
                begin, arguments = start + 100 + 50 * place, message(collective, size)
                builder.kernel(
                    kernel,
                    begin,
                    begin + 40,
                    launch=start + 2 + at,
                    stream=COMM + at,
                    args=arguments,
                )
        return overlaptrace.analyze(builder.write(next(names)))

    return make


def test_budgets_alone_judge_no_time(traced):
    base, slower = traced(["GGS"] * 4), traced(["GGS"] * 4, slowdown=3)
    assert gate(base, slower).verdict == "regression"
    result = gate(base, slower, budgets_only=True)
    assert (result.verdict, result.message) == ("pass", "Every budget holds.")
    assert (result.warnings, result.moves, result.by_part) == ([], [], [])


@pytest.mark.parametrize(
    ("step", "broken"),
    [
        ([("R", 4000), ("R", 4000)], ["Budget: calls"]),
        ([("R", 8004)], ["Budget: bytes"]),
        ([("R", 7996)], []),
    ],
)
def test_budgets_alone_are_the_base_s_calls_and_bytes_unless_some_are_given(traced, step, broken):
    sides = traced(["R"] * 3), traced([step] * 3)
    checks = gate(*sides, budgets_only=True).checks
    assert [check.title for check in checks if check.outcome == "regression"] == broken
    assert gate(*sides, budgets_only=True, max_calls=2).verdict == "pass"


def test_every_output_shows_budgets_alone(run, traced, tmp_path):
    for name, steps in (("base", ["GGS"] * 3), ("moved", ["GSG"] * 3)):
        (tmp_path / f"{name}.saved").write_bytes(msgspec.json.encode(traced(steps)))
    arguments = [
        tmp_path / "base.saved",
        tmp_path / "moved.saved",
        "--budgets-only",
        "--same-order",
    ]
    files = {flag: tmp_path / f"out.{flag}" for flag in ("markdown", "junit", "html", "json")}
    code, out, _ = run("gate", *arguments, *(f"--{flag}={path}" for flag, path in files.items()))
    assert code == 1
    assert "Step time" not in out
    for text in (out, *(path.read_text("utf-8") for path in files.values())):
        assert "call 2 of a step is reduce" in text
    assert json.loads(files["json"].read_text())["checks"][-1]["metric"] == "order"
    assert "regression" in run("compare", *arguments, "--format", "csv")[1]


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (["GGSR"] * 4, None),
        (["GSR"] * 4, None),
        (["GSGR"] * 4, "call 2 of a step is reduce_scatter"),
        (["GGSR", "GGSR", "GGRS", "GGSR"], "call 3 of a step is all_reduce"),
        (["GGSRR"] * 4, "has only 4"),
    ],
)
def test_calls_may_be_left_out_but_not_moved_or_added(traced, steps, said):
    result = gate(traced(["GGSR"] * 4), traced(steps), budgets_only=True, same_order=True)
    assert result.verdict == ("regression" if said else "pass")
    assert (said or "holds") in result.message


def test_order_is_that_of_issue_in_any_step_of_a_cycle_and_after_the_warm_up(traced):
    settings = {"budgets_only": True, "same_order": True}
    base = traced(["GS", "GSR"] * 3)
    assert gate(base, traced(["GSR", "GS"] * 3, reverse_streams=True), **settings).verdict == "pass"
    warming = traced(["SG", "GSR", *["GS", "GSR"] * 2])
    assert gate(base, warming, **settings).verdict == "regression"
    assert gate(base, warming, skip_steps=1, **settings).verdict == "pass"


def test_extra_calls_in_one_step_are_not_set_aside_from_a_budget(traced):
    usual, odd = traced(["R"] * 8), traced(["R"] * 3 + ["RGG"] + ["R"] * 4)
    result = gate(usual, odd, budgets_only=True)
    assert (result.verdict, "2 more calls" in result.message) == ("inconclusive", True)
    assert gate(odd, odd, budgets_only=True).verdict == "pass"
    assert gate(odd, usual, budgets_only=True).verdict == "pass"


@pytest.mark.parametrize(
    ("base", "candidate", "settings", "reason"),
    [
        (Step(), Step(size=8), {"max_bytes": "base"}, "base does not record the size"),
        (Step(size=8), Step(), {"max_bytes": "1GB"}, "candidate does not record the size"),
        (Step(), Step(), {"budgets_only": True}, "does not record the size"),
        (Step(), Step(), {"same_order": True}, "does not record the order"),
        (Step(0, 0), Step(0, 0), {"min_overlap": 50}, "has no communication"),
    ],
)
def test_a_budget_that_cannot_be_checked_is_no_pass(base, candidate, settings, reason):
    with pytest.raises(InputError, match=f"cannot be checked: .*{reason}"):
        gate(steady(base), steady(candidate), **settings)


def test_a_regression_stands_although_a_budget_cannot_be_checked():
    result = gate(steady(), steady(Step(time=400, size=8)), max_bytes="base")
    assert (result.verdict, outcomes(result)["budget"]) == ("regression", "skipped")
    assert "cannot be checked" in result.warnings[-1].message


def routed(seed, mean, spread, launches=5):
    sizes = random.Random(seed)
    return analysis(
        [[[Step(size=round(sizes.gauss(mean, spread))) for _ in range(8)]] for _ in range(launches)]
    )


@pytest.mark.parametrize("launches", [1, 5])
def test_routed_bytes_fail_only_beyond_their_own_scatter(launches):
    def failures(mean):
        pairs = (
            (routed(n, 1e6, 1000, launches), routed(-n, mean, 1000, launches))
            for n in range(1, 101)
        )
        return sum(gate(*pair, max_bytes="base").verdict != "pass" for pair in pairs)

    assert failures(1e6) <= 2
    assert failures(1.004e6) == 100


def test_a_large_rise_within_the_scatter_is_left_open_and_a_number_is_a_hard_line():
    base, candidate = (
        analysis([[[Step(size=mean + off) for off in (-300, 0, 300)]]]) for mean in (1000, 1100)
    )
    assert gate(base, candidate, max_bytes="base").verdict == "inconclusive"
    assert gate(base, candidate, max_bytes=1099).verdict == "regression"
    assert gate(steady(Step(size=1000)), candidate, max_bytes="base").verdict == "regression"


def test_the_scatter_of_routed_bytes_hides_no_rise_in_another_collective(traced):
    def side(reduced, more):
        return traced([[("X", size + more), ("R", reduced)] for size in (90_000, 80_000, 99_000)])

    result = gate(side(8000, 0), side(8000, 40), max_bytes="base")
    assert (result.verdict, "vary as much" in result.notes[0]) == ("pass", True)
    assert gate(side(8000, 0), side(8040, 0), max_bytes="base").verdict == "regression"
