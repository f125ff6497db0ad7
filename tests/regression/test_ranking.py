"""The ranking of a sweep, and the rule by which an experiment stops early."""

import math
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.ranking import LaunchFigures
from overlaptrace.output.markdown import to_markdown
from overlaptrace.output.ranking import ranking_csv, ranking_document
from overlaptrace.profiling.experiments import loop
from overlaptrace.profiling.launch.supervisor import Variant
from overlaptrace.regression.ranking import MeasuredVariant, measured_variant, rank_variants
from overlaptrace.regression.stopping import ranking_is_clear, verdict_is_clear
from overlaptrace.runs.folder import LaunchRecord, Manifest, RunFolder
from tests.regression.results import MS, Step, analysis, gate, overlaps


def variant(name, times, unprofiled=None):
    launches = [
        LaunchFigures(step_ns=time * MS, exposed_ns=0, unprofiled_step_ns=bare and bare * MS)
        for time, bare in zip(times, unprofiled or [None] * len(times), strict=True)
    ]
    return MeasuredVariant(name, Manifest(), launches)


def shown(*variants):
    return to_markdown(ranking_document(rank_variants(variants, None)), []).replace("\\", "")


def test_the_fastest_comes_first_and_a_failure_last():
    failed = MeasuredVariant("oom", Manifest(), failure="=out of memory")
    variants = [failed, variant("c", [149, 150, 151]), variant("a", [99, 100, 101])]
    ranking = rank_variants([*variants, variant("b", [100, 101, 102])], None)
    assert [row.name for row in ranking.variants] == ["a", "b", "c", "oom"]
    assert [row.step.tied_with for row in ranking.variants[:3]] == [["b"], ["a"], []]
    margin = 4.303 / math.sqrt(3)  # Student's t for 2 degrees of freedom, from a table.
    expected = ((100 - margin) * MS, (100 + margin) * MS)
    assert ranking.variants[0].step.interval_ns == pytest.approx(expected, rel=1e-5)
    assert ranking_csv(ranking).splitlines()[-1].endswith(",'=out of memory")


@given(st.integers(0, 5))
def test_ties_are_those_of_tukeys_test(seed):
    draw = random.Random(seed)
    times = [[draw.gauss(100 + 3 * n, 2) for _ in range(3 + n % 2)] for n in range(4)]
    chances = stats.tukey_hsd(*[list(map(math.log, each)) for each in times]).pvalue
    for row in rank_variants([variant(str(n), t) for n, t in enumerate(times)], None).variants:
        tied = {str(n) for n in range(4) if chances[int(row.name), n] > 0.05} - {row.name}
        assert set(row.step.tied_with) == tied


def test_ties_are_said_and_one_launch_proves_nothing():
    text = shown(variant("a", [99, 101]), variant("b", [200, 202]), variant("c", [201, 203]))
    assert "a is the fastest" in text
    assert "b cannot be told apart from c." in text
    text = shown(variant("a", [100]), variant("b", [200]))
    assert "no variants can be told apart" in text
    assert "fastest" not in text


@pytest.mark.parametrize(("bare", "reversed_"), [([60, 61], True), ([95, 96], False)])
def test_an_order_that_the_profiler_has_changed_is_pointed_out(bare, reversed_):
    text = shown(variant("a", [100, 101], [80, 81]), variant("b", [120, 121], bare))
    assert ("it has changed the order" in text) == reversed_


@pytest.mark.parametrize(("slow_launches", "step_ms"), [(3, 300), (1, 200)])
def test_a_slow_step_counts_if_every_launch_has_one_and_not_if_it_comes_once(
    slow_launches, step_ms
):
    launches = [[[Step()] * 8] for _ in range(3)]
    for number in range(slow_launches):
        launches[number][0][2 + number] = Step(time=1000)
    measured = measured_variant("a", Manifest(), analysis(launches))
    assert [each.step_ns for each in measured.launches] == pytest.approx([step_ms * MS] * 3)


@pytest.mark.parametrize(("analysed", "peaks"), [(2, [10, 20]), (1, [None])])
def test_a_launch_picked_out_of_a_run_does_not_take_the_record_of_another(analysed, peaks):
    records = [LaunchRecord(launch=n, peak_memory_bytes={0: 10 * (n + 1)}) for n in range(2)]
    launches = [[[Step()] * 4] for _ in range(analysed)]
    measured = measured_variant("a", Manifest(launches=records), analysis(launches))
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
    assert ranking_is_clear([[100, 100.1, 99.9], other], GateSettings(), looks=7) == clear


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
