"""The ranking of a sweep, and the rule by which an experiment stops early."""

import math
import random
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Overhead
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.output.regression.ranking import ranking_csv, ranking_document
from overlaptrace.output.render.markdown import to_markdown
from overlaptrace.profiling.experiments import loop
from overlaptrace.profiling.launch.supervisor import Variant
from overlaptrace.regression.experiments import ranking as ranking_module
from overlaptrace.regression.experiments.ranking import MeasuredVariant, rank_variants
from overlaptrace.regression.experiments.stopping import ranking_is_clear, verdict_is_clear
from overlaptrace.runs.failures import stored_reason
from overlaptrace.runs.folder import RunFolder
from overlaptrace.runs.manifest import LaunchRecord, Manifest
from overlaptrace.support.errors import InputError, JobError
from tests.regression.results import MS, Step, analysis, gate, overlaps, varying


def variant(name, times, unprofiled=(), exposed=40, **more):
    records = [
        LaunchRecord(launch=number, overhead=Overhead(unprofiled_step_ns=bare * MS))
        for number, bare in enumerate(unprofiled)
    ]
    steps = (Step(time=time, exposed=exposed, hidden=50 - exposed) for time in times)
    return MeasuredVariant(name, Manifest(launches=records), varying(*steps, name=name, **more))


def ranked(*variants, **settings):
    return rank_variants(variants, GateSettings(**settings), None)


def shown(*variants, **settings):
    return to_markdown(ranking_document(ranked(*variants, **settings)), []).replace("\\", "")


def test_every_variant_has_a_state_and_only_sound_ones_a_rank():
    cut = [TraceWarning(Code.CUT_OFF, "The file ends early.")]
    ranking = ranked(
        MeasuredVariant("oom", Manifest(), failure="=out of memory"),
        variant("cut", [60, 60, 60], warnings=cut),
        variant("c", [149, 150, 151]),
        variant("noisy", [90, 110, 130]),
        variant("a", [99, 100, 101]),
        variant("b", [101, 102, 103]),
    )
    assert [(row.name, row.state) for row in ranking.variants] == [
        ("a", "tied"),
        ("b", "tied"),
        ("noisy", "undecided"),
        ("c", "slower"),
        ("cut", "damaged"),
        ("oom", "failed"),
    ]
    assert [row.slower_pct for row in ranking.variants[1:4]] == pytest.approx([2, 10, 50])
    assert (ranking.variants[4].step, ranking.variants[4].failure) == (
        None,
        "cut is cut off. The file ends early.",
    )
    margin = 4.303 / math.sqrt(3)  # Student's t for 2 degrees of freedom, from a table.
    expected = ((100 - margin) * MS, (100 + margin) * MS)
    assert ranking.variants[0].step.interval_ns == pytest.approx(expected, rel=1e-5)
    assert ranking_csv(ranking).splitlines()[-1].endswith(",'=out of memory,failed")


@given(st.integers(0, 7))
def test_two_variants_are_tied_unless_the_gate_fails_one_against_the_other(seed):
    draw = random.Random(seed)
    variants = {
        str(n): variant(str(n), [draw.gauss(100 + 8 * n, 3) for _ in range(1 + seed % 4)])
        for n in (0, 1, 2, 9)
    }
    rows = ranked(*variants.values()).variants
    for at, row in enumerate(rows):
        for later in rows[at + 1 :]:
            sides = variants[row.name].analysis, variants[later.name].analysis
            assert (later.name in row.step.tied_with) == (gate(*sides).verdict != "regression")
            assert gate(*reversed(sides)).verdict != "regression"


def test_a_pair_is_judged_one_way_unless_the_other_could_differ():
    variants = [variant(str(n), [99 + n, 100 + n, 101 + n]) for n in (3, 0, 40, 1, 20, 2)]
    with mock.patch.object(ranking_module, "judge_sides", wraps=ranking_module.judge_sides) as gate:
        rows = ranked(*variants).variants
    assert [row.name for row in rows] == ["0", "1", "2", "3", "20", "40"]
    # Each of the 15 pairs, and the first against each other one for its budgets.
    assert gate.call_count == 15 + 5


def test_the_outcome_is_said():
    a, b, slow = variant("a", [99, 100, 101]), variant("b", [101] * 3), variant("s", [200] * 3)
    assert "a is the fastest" in shown(a, slow)
    assert "a and b tie for the fastest." in shown(a, b, slow)
    assert "a is the fastest" in shown(a, variant("b", [104] * 3), step_time_tolerance=1)
    text = shown(variant("a", [100]), variant("b", [120]))
    assert "a cannot be told apart from b." in text
    assert "launches a side should settle it" in text
    assert "No variant can be ranked." in shown(a, b, skip_steps=3)


def test_a_variant_that_the_gate_fails_for_another_reason_says_so():
    a, b = variant("a", [100] * 3, exposed=10), variant("b", [101] * 3, exposed=30)
    assert "b: Against a, the gate fails it. Overlap fell" in shown(a, b)
    quick = variant("quick", [60] * 3, exposed=30)
    assert "quick: Against a, the gate fails it. Budget" in shown(a, quick, max_exposed="20ms")


def test_steps_that_the_gate_skips_are_not_ranked():
    cold = MeasuredVariant("cold", Manifest(), analysis([[[Step(time=300), Step(time=150)]]] * 3))
    first, _ = ranked(cold, variant("b", [200] * 3), skip_steps=1).variants
    assert (first.name, first.step.mean_ns) == ("cold", 150 * MS)


@pytest.mark.parametrize(
    ("error", "stored"),
    [
        (JobError("the job exited with 1 after a.KeyError: hf_1. Nothing"), " after a.KeyError."),
        (JobError("the job exited with 1 after hf_1. Nothing was captured."), "exited with 1."),
        (InputError("nothing was captured: hf_1"), "could not be captured."),
    ],
)
def test_the_text_of_a_jobs_exception_is_not_stored(error, stored):
    assert stored_reason(error).endswith(stored)
    assert "hf_1" not in stored_reason(error)


@pytest.mark.parametrize(("bare", "reversed_"), [([60, 61, 62], True), ([95, 96, 97], False)])
def test_an_order_that_the_profiler_has_changed_is_pointed_out(bare, reversed_):
    text = shown(variant("a", [100] * 3, [80, 81, 82]), variant("b", [120] * 3, bare))
    assert ("it has changed the order" in text) == reversed_


@pytest.mark.parametrize(("slow_launches", "step_ms"), [(3, 300), (1, 200)])
def test_a_slow_step_counts_if_every_launch_has_one_and_not_if_it_comes_once(
    slow_launches, step_ms
):
    launches = [[[Step()] * 8] for _ in range(3)]
    for number in range(slow_launches):
        launches[number][0][2 + number] = Step(time=1000)
    (measured,) = ranked(MeasuredVariant("a", Manifest(), analysis(launches))).variants
    assert [each.step_ns for each in measured.launches] == pytest.approx([step_ms * MS] * 3)


@pytest.mark.parametrize(("analysed", "peaks"), [(2, [10, 20]), (1, [None])])
def test_a_launch_picked_out_of_a_run_does_not_take_the_record_of_another(analysed, peaks):
    records = [LaunchRecord(launch=n, peak_memory_bytes={0: 10 * (n + 1)}) for n in range(2)]
    launches = [[[Step()] * 4] for _ in range(analysed)]
    (measured,) = ranked(
        MeasuredVariant("a", Manifest(launches=records), analysis(launches))
    ).variants
    assert [each.peak_memory_bytes for each in measured.launches] == peaks


def test_an_early_look_needs_more_evidence_than_the_gate():
    base, settings = overlaps(60, 61, 59), GateSettings()
    marginal, plain = overlaps(54, 55, 53), overlaps(20, 21, 19)
    assert gate(base, marginal).verdict == "regression"
    assert not verdict_is_clear(base, [marginal], settings, looks=7)
    assert verdict_is_clear(base, [plain], settings, looks=7)
    assert not verdict_is_clear(base, [plain, marginal], settings, looks=7)


def test_a_noisy_pass_is_not_clear_and_a_quiet_one_is():
    noisy, quiet = overlaps(50, 60, 70), overlaps(59.9, 60, 60.1)
    assert gate(noisy, noisy).verdict == "pass"
    assert not verdict_is_clear(noisy, [noisy], GateSettings(), looks=7)
    assert verdict_is_clear(quiet, [quiet], GateSettings(), looks=7)


@pytest.mark.parametrize(
    ("other", "clear"),
    [([200, 200.1, 199.9], True), ([100.1, 100, 100.2], True), ([95, 104, 113], False)],
)
def test_a_sweep_is_clear_when_each_other_variant_is_slower_or_as_good(other, clear):
    variants = [variant("a", [100, 100.1, 99.9]), variant("b", other)]
    assert ranking_is_clear(variants, GateSettings(), looks=7) == clear


@pytest.mark.parametrize(
    ("finished", "clear_at", "expected"),
    [
        ((0, 0), 3, "a0 b0 a1 b1 a2 b2"),
        ((0, 0), 1, "a0 b0 a1 b1"),
        ((0, 0), 9, "a0 b0 a1 b1 a2 b2 a3 b3"),
        ((3, 2), 2, "b2"),
    ],
)
def test_rounds_are_added_until_the_verdict_is_clear(
    tmp_path, monkeypatch, finished, clear_at, expected
):
    launched = []
    monkeypatch.setattr(
        loop, "run_launch", lambda each, number, *_, **__: launched.append(f"{each.name}{number}")
    )
    loop.Experiment(
        variants=[Variant(name=n, folder=RunFolder(tmp_path / n), manifest=None) for n in "ab"],
        plan=None,
        launcher=SimpleNamespace(),
        repeats=2,
        max_repeats=4,
        on_progress=lambda progress: None,
        is_settled=lambda active: sum(finished) + len(launched) >= 2 * clear_at,
    ).run(tmp_path, dict(zip("ab", finished, strict=True)))
    assert " ".join(launched) == expected
