"""What passes, what fails and what is left open. The base is 40 ms exposed and 60 ms hidden."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from overlaptrace.model.gate_settings import Budget, GateSettings
from overlaptrace.model.results import Overhead
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.output.regression.comparison import comparison_document
from overlaptrace.output.render.markdown import to_markdown
from overlaptrace.regression.compare import compare_results
from tests.regression.results import MS, Step, analysis, gate, outcomes, overlaps, steady, varying

# Launches and steps: one of each of the three kinds of sample.
SHAPES = pytest.mark.parametrize("shape", [(5, 3), (1, 5), (1, 1)])


def judge(shape, base, candidate, **settings):
    launches, steps = shape
    sides = (steady(*ranks, launches=launches, steps=steps) for ranks in (base, candidate))
    return gate(*sides, drift=0, **settings)


@SHAPES
@pytest.mark.parametrize(
    ("candidate", "failing", "note"),
    [
        (Step(), [], None),
        (Step(exposed=42, hidden=58, time=210), [], None),
        (Step(exposed=42.1, hidden=57.9), ["exposed"], "ratio held"),
        (Step(exposed=50, hidden=50), ["overlap", "exposed"], None),
        (Step(hidden=20), [], "hidden communication was removed"),
        (Step(exposed=50, hidden=20), ["overlap", "exposed"], None),
        (Step(exposed=60, hidden=90), ["exposed"], "ratio held"),
        (Step(exposed=20, hidden=80, time=230), ["step_time"], "bought with slower steps"),
        (Step(exposed=20, hidden=30), [], "shorter"),
    ],
)
def test_trade_offs(shape, candidate, failing, note):
    result = judge(shape, [Step()], [candidate])
    assert [check.name for check in result.checks if check.outcome != "pass"] == failing
    assert (result.verdict, result.exit_code) == (("regression", 1) if failing else ("pass", 0))
    assert [note in each for each in result.notes] == ([True] if note else [])


def test_a_time_has_a_floor_under_its_tolerance():
    base = steady(Step(exposed=0.001))
    assert gate(base, steady(Step(exposed=0.011))).verdict == "pass"
    assert gate(base, steady(Step(exposed=0.012))).verdict == "regression"
    assert gate(base, steady(Step(exposed=0.012)), time_floor="20 µs").verdict == "pass"


def noisy(overlap, scales, size=None):
    return varying(*(Step((100 - overlap) * each, overlap * each, size=size) for each in scales))


SCALES = [0.8, 0.9, 1.0, 1.1, 1.2]
LOWER_SCALES = [0.75 * scale for scale in SCALES]


def test_communication_that_is_shorter_by_chance_excuses_nothing():
    result = gate(noisy(60, SCALES), noisy(50, LOWER_SCALES))
    assert outcomes(result) == {"overlap": "regression", "exposed": "pass", "step_time": "pass"}
    assert "do not show" in result.notes[0]


def test_fewer_bytes_show_removal_through_the_noise():
    result = gate(noisy(60, SCALES, size=1000), noisy(50, LOWER_SCALES, size=750))
    assert result.verdict == "pass"
    assert "25 % fewer bytes" in result.notes[0]
    assert "removed, not overlapped" in result.notes[0]


def test_a_few_bytes_less_do_not_excuse_a_large_fall():
    base, candidate = steady(Step(size=1000)), steady(Step(exposed=50, hidden=48, size=980))
    assert outcomes(gate(base, candidate, exposed_tolerance=30))["overlap"] == "regression"


@SHAPES
@pytest.mark.parametrize(
    ("changed", "title"),
    [
        (Step(exposed=50, hidden=50), "Overlap of worst rank 5"),
        (Step(exposed=48, hidden=72), "Exposed time of worst rank 5"),
    ],
)
def test_one_rank_is_not_averaged_away(shape, changed, title):
    # Rank 0 is the worst both before and after, as a first pipeline stage might be.
    base = [Step(exposed=90, hidden=10), *[Step()] * 15]
    result = judge(shape, base, [*base[:5], changed, *base[6:]], exposed_tolerance=10)
    assert [check.title for check in result.checks if check.outcome != "pass"] == [title]
    assert (result.by_rank[0].rank, result.by_rank[0].candidate_ns) == (5, changed.exposed * MS)


def test_a_straggler_that_moves_between_launches_is_caught():
    launches = [
        [[Step(exposed=48, hidden=52) if rank == slow else Step()] for rank in range(16)]
        for slow in range(5)
    ]
    result = gate(steady(*[Step()] * 16), analysis(launches))
    assert (result.verdict, result.checks[3].title) == ("regression", "Exposed time of worst rank")


def test_ranks_have_tolerances_of_their_own():
    base, candidate = steady(Step(), Step()), steady(Step(36, 64), Step(44, 56))
    assert gate(base, candidate).verdict == "regression"
    wider = {"rank_overlap_tolerance": 5, "rank_exposed_tolerance": 11}
    assert gate(base, candidate, **wider).verdict == "pass"


def test_each_gpu_of_one_process_counts_as_a_rank():
    def one_process(result):
        entries = [replace(entry, rank=0, device=entry.rank) for entry in result.ranks]
        return replace(result, ranks=entries)

    sides = steady(Step(), Step()), steady(Step(30, 70), Step(50, 50))
    assert gate(*map(one_process, sides)).checks[3].title.endswith("rank 0, GPU 1")


UNSURE = overlaps(54, 66, 60, 57, 63), overlaps(49, 61, 55, 52, 58)


@pytest.mark.parametrize(("choice", "code"), [(None, 3), ("pass", 0), ("fail", 1)])
def test_beyond_tolerance_within_noise_is_inconclusive(choice, code):
    result = gate(*UNSURE, on_inconclusive=choice)
    check = result.checks[0]
    assert (result.verdict, result.exit_code) == ("inconclusive", code)
    # The spread is 4.74 points, so the error is 3; with 3 checks t is 3.632.
    assert check.interval == pytest.approx((-5 - 3 * 3.632, -5 + 3 * 3.632), abs=0.02)
    assert f"About {check.launches_needed} launches" in result.message
    assert check.launches_needed == 25  # 2 (2.71 + 0.84)² (4.74 / 5)² + 2.71² / 4


def test_a_regression_is_not_waved_through_with_the_inconclusive():
    assert gate(*UNSURE, on_inconclusive="pass", min_overlap=56).exit_code == 1


def test_three_launches_show_a_total_loss_however_uneven_the_spreads():
    assert gate(overlaps(30, 45, 38), overlaps(0, 0, 0)).verdict == "regression"


def test_a_pass_says_what_it_could_have_detected():
    assert "3.0 points of overlap, 2.00 ms (5.0 %)" in gate(steady(), steady()).message
    assert gate(UNSURE[0], UNSURE[0]).checks[0].detectable == pytest.approx(14, abs=0.3)


def test_sides_may_differ_in_step_count_and_warm_up_can_be_skipped():
    slow = Step(exposed=400, time=900)
    candidate = analysis([[[slow, slow, Step()]]] * 5)
    assert gate(steady(steps=9), candidate).verdict == "regression"
    result = gate(steady(steps=9), candidate, skip_steps=2)
    assert (result.verdict, result.base.steps, result.candidate.steps) == ("pass", 35, 5)
    assert result.by_operation[0].change_ns == 0


def repeating(*cycle, times=2, more=0):
    return analysis([[[*cycle * times, *cycle[:more]]]] * 5)


def test_steps_without_communication_do_not_hide_the_one_with_it():
    base, candidate = (
        repeating(*[Step(0, 0)] * 3, last, times=1) for last in (Step(), Step(60, 90))
    )
    result = gate(base, candidate)
    assert (result.verdict, result.checks[1].change) == ("regression", 20 * MS / 4)


def test_a_few_steps_without_communication_are_left_out():
    result = gate(steady(), analysis([[[Step()] * 3 + [Step(0, 0, time=90)]]] * 5))
    assert (result.verdict, result.checks[1].change, result.checks[2].change) == ("pass", 0, 0)
    assert result.warnings[0].message == "candidate: Left out 5 steps without communication."


def test_gradient_accumulation_is_judged_by_whole_cycles():
    accumulating = repeating(Step(), *[Step(0, 0)] * 3)
    lost_no_sync = gate(accumulating, steady())
    assert (lost_no_sync.verdict, lost_no_sync.checks[1].change) == ("regression", 30 * MS)
    assert gate(steady(), accumulating).checks[1].improved
    slower = gate(accumulating, repeating(Step(), *[Step(0, 0, time=300)] * 3))
    assert (slower.verdict, slower.checks[2].change) == ("regression", 75 * MS)
    longer = gate(accumulating, repeating(Step(), *[Step(0, 0)] * 3, times=3, more=1))
    assert [check.change for check in longer.checks] == pytest.approx([0, 0, 0], abs=1e-6)


def test_a_collective_that_ran_once_is_noted_and_its_budget_holds():
    once = Step(140, split={("all_reduce", "grads"): 40, ("broadcast", None): 100})
    candidate = analysis([[[Step()] * 4 + [once]]] + [[[Step()] * 5]] * 4)
    result = gate(steady(), candidate)
    assert (result.verdict, result.checks[1].change) == ("pass", 0)
    assert "Step 4 of launch 0 stalled, with 100 ms more exposed" in result.notes[0]
    budget = gate(steady(), candidate, budgets=(Budget(collective="broadcast", max_exposed="1ms"),))
    assert (budget.verdict, budget.checks[-1].candidate) == ("regression", 4 * MS)


def test_a_collective_that_is_gone_with_nothing_in_its_place_is_noted():
    def notes(*others):
        kept = {("all_gather", None): 5} | dict.fromkeys(others, 5)
        base = steady(Step(45, split={("all_reduce", None): 40, ("all_gather", None): 5}))
        return " ".join(gate(base, steady(Step(sum(kept.values()), split=kept))).notes)

    assert "all_reduce was exposed for 40.0 ms a step and is gone" in notes()
    assert "is gone" not in notes(("reduce_scatter", None))


def test_communication_that_is_new_is_judged_by_its_exposed_time():
    result = gate(steady(Step(0, 0)), steady())
    assert outcomes(result) == {"overlap": "skipped", "exposed": "regression", "step_time": "pass"}


def split(dispatch, combine, grads):
    parts = {
        ("all_to_all", "dispatch"): dispatch,
        ("all_to_all", "combine"): combine,
        ("all_reduce", "grads"): grads,
    }
    return Step(exposed=sum(parts.values()), split={key: ms for key, ms in parts.items() if ms})


def test_a_failure_says_where_largest_first():
    result = gate(steady(*[split(10, 0, 30)] * 2), steady(split(12, 10, 25), split(12, 30, 25)))
    assert [(each.label, each.change_ns / MS) for each in result.by_operation] == [
        ("combine", 20),
        ("dispatch", 2),
        ("grads", -5),
    ]
    assert [(each.rank, each.change_ns / MS) for each in result.by_rank] == [(1, 27), (0, 7)]


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        ({"min_overlap": 60}, "pass"),
        ({"min_overlap": 60.1}, "regression"),
        ({"max_exposed": "40ms"}, "pass"),
        ({"max_exposed": "39999 us"}, "regression"),
        ({"budgets": (Budget(collective="all_to_all", max_exposed="15ms"),)}, "pass"),
        ({"budgets": (Budget(collective="all_to_all", max_exposed="14ms"),)}, "regression"),
        ({"budgets": (Budget(label="combine", max_exposed="5ms"),)}, "pass"),
        ({"budgets": (Budget(label="combine", max_exposed=0),)}, "regression"),
    ],
)
def test_budgets_hold_whatever_the_base_did(settings, verdict):
    side = steady(split(10, 5, 25))
    assert gate(side, side, **settings).verdict == verdict


def test_compare_tells_sides_of_one_name_apart_and_gives_each_warning_once():
    shared, own = TraceWarning("cpu_run", "On a CPU."), TraceWarning("rank_guessed", "Guessed.")
    base = steady(name="a", warnings=[shared], launches=1)
    other = steady(name="b", warnings=[shared, own], launches=1)
    comparison = compare_results(base, [base, other], GateSettings())
    names = [comparison.base.name, *(each.candidate.name for each in comparison.candidates)]
    assert names == ["a (base)", "a (candidate 1)", "b"]
    assert [each.message for each in comparison.warnings[:2]] == ["On a CPU.", "b: Guessed."]
    assert [each.code for each in comparison.warnings[2:]] == ["few_launches"]


def test_step_time_without_the_profiler_is_noted_where_both_sides_have_it():
    base, candidate = (steady(overhead=Overhead(unprofiled_step_ns=ms * MS)) for ms in (100, 125))
    assert "from 100 ms to 125 ms (+25.0 %)" in gate(base, candidate).notes[0]
    assert gate(base, steady()).notes == []


def test_fewer_launches_than_were_calibrated_for_get_a_warning():
    assert "calibrated for 8" in gate(steady(), steady(), launches=8).warnings[0].message


TIMES = st.sampled_from([0, 0.001, 1, 7, 40, 1000])
STEPS = st.builds(Step, TIMES, TIMES, TIMES, st.sampled_from([None, 0, 10, 1000]))
RUNS = st.lists(
    st.lists(st.lists(STEPS, min_size=1, max_size=3), min_size=1, max_size=2),
    min_size=1,
    max_size=4,
).map(analysis)


@given(RUNS)
def test_nothing_regresses_against_itself(run):
    (result,) = compare_results(run, [run], GateSettings(allow=("ranks",))).candidates
    assert result.verdict in ("pass", None)
    assert not any(check.change or check.improved for check in result.checks)


@given(RUNS, RUNS)
def test_a_regression_is_beyond_both_tolerance_and_noise(base, candidate):
    (result,) = compare_results(base, [candidate], GateSettings()).candidates
    for check in result.checks:
        if check.outcome == "regression":
            low, high = check.interval or (check.change, check.change)
            assert abs(check.change) > check.tolerance
            assert high < 0 if check.metric == "overlap_pct" else low > 0


@pytest.mark.parametrize(
    ("ranks", "excused", "left"),
    [
        ([Step(90, 10, time=150)] * 2, "the rise in exposed time passes", "90.0 ms a step, which"),
        ([Step(83.5, 16.5, time=150)] * 2, "the lower overlap passes", "83.5 ms a step, which"),
        ([Step(0, 100, time=150), Step(90, 10, time=150)], "one rank's worse", "45.0 ms a step."),
    ],
)
def test_a_faster_step_says_what_it_excuses(ranks, excused, left):
    result = gate(steady(Step(80, 20), Step(80, 20)), steady(*ranks))
    assert result.verdict == "pass"
    assert result.notes[0].startswith(f"The step is 50.0 ms (25.0 %) shorter, so {excused}")
    assert f"could gain up to {left}" in result.notes[0]


@pytest.mark.parametrize(("time", "verdict"), [(209, "pass"), (211, "regression"), (100, "pass")])
def test_a_job_without_communication_is_judged_by_its_step_time(time, verdict):
    result = gate(steady(*[Step(0, 0)] * 2), steady(*[Step(0, 0, time)] * 2))
    assert outcomes(result) == {"overlap": "skipped", "exposed": "skipped", "step_time": verdict}
    assert result.notes == ["Neither side communicates in its steps, so only step time is judged."]


@pytest.mark.parametrize(
    ("comm", "verdict"), [(0.004, "pass"), (0.09, "pass"), (0.11, "regression")]
)
def test_overlap_has_the_same_floor_in_time(comm, verdict):
    """A tenth more of it is exposed, and the floor is 0.01 ms."""
    sides = (steady(*[Step(share * comm, (1 - share) * comm)] * 2) for share in (0.1, 0.2))
    result = gate(*sides, exposed_tolerance=1000)
    assert (outcomes(result)["overlap"], result.verdict) == (verdict, verdict)


def test_a_comparison_states_a_gain_only_beyond_drift():
    def text(base, candidate):
        return to_markdown(
            comparison_document(compare_results(base, [candidate], GateSettings())), []
        )

    faster = Step(exposed=20, hidden=80, time=180)
    assert "the step is 20.0 ms (10.0 %) shorter" in text(steady(), steady(faster)).replace(
        "\\", ""
    )
    one_launch = text(steady(launches=1), steady(faster, launches=1))
    assert "Beyond noise, overlap is 20.0 points higher." in one_launch  # And not the two times.
    assert "Beyond noise" not in text(steady(), steady(Step(time=195)))
