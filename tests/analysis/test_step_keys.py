"""The keys for one step, in a summary and in a side of a comparison, are the typical step's."""

import json

import msgspec
import pytest

import overlaptrace
from overlaptrace.output.analysis.explanation import explanation_csv
from tests.traces import ALL_REDUCE, GEMM, Builder, message, simple

MS = 1_000_000
KEYS = ("step_time_ns", "step_exposed_ns", "step_comm_ns", "step_comm_bytes")
# The stall is set aside: the other five steps take 100 ms after a gap of 5, and communicate for
# 30, 30, 30, 31 and 32 ms, of which 10 are hidden.
TYPICAL = [105 * MS, 20_600_000, 30_600_000, 1000]


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    builder, start = Builder(), 0
    steps = zip((100, 100, 100, 900, 100, 100), (30, 30, 30, 30, 31, 32), strict=True)
    for step, (length, comm) in enumerate(steps):
        builder.step(step, start, start + 1000 * length)
        builder.kernel(GEMM, start, start + 50_000, launch=start)
        times = start + 40_000, start + 40_000 + 1000 * comm
        builder.kernel(ALL_REDUCE, *times, launch=start, args=message("allreduce", 1000))
        start += 1000 * (length + 5)
    return overlaptrace.analyze(builder.write(tmp_path_factory.mktemp("steps") / "t.json"))


def keys_of(result):
    return [getattr(result.summary, key) for key in KEYS]


def test_a_summary_has_the_typical_step_and_only_its_budget_the_mean(analysis):
    assert keys_of(analysis) == TYPICAL
    assert {type(value) for value in keys_of(analysis)} == {int}
    assert analysis.summary.budget.step_ns == round((1400 / 6 + 5) * MS)


def test_a_side_has_the_typical_step(analysis):
    side = overlaptrace.gate(analysis, analysis).base
    values = [side.duration_ns, side.exposed_ns, side.comm_ns, side.comm_bytes]
    assert values == pytest.approx(TYPICAL)
    assert side.overlap_pct == pytest.approx(100 * 10 / 30.6)


@pytest.mark.parametrize("has_typical", [True, False])
def test_a_result_saved_with_medians_is_filled_in_as_it_is_loaded(analysis, tmp_path, has_typical):
    saved = msgspec.to_builtins(analysis)
    saved["summary"] |= dict(zip(KEYS, (100 * MS, 20 * MS, 30 * MS, 1000), strict=True))
    if not has_typical:
        del saved["summary"]["typical"], saved["summary"]["budget"]
        for step in saved["ranks"][0]["steps"]:
            del step["budget"], step["gap_ns"]
    (path := tmp_path / "saved.json").write_text(text := json.dumps(saved))
    loaded = overlaptrace.analyze(path)
    assert keys_of(loaded) == TYPICAL
    assert loaded.summary.typical == analysis.summary.typical
    assert [step.gap_ns for step in loaded.ranks[0].steps] == [None] + [5 * MS] * 5
    assert path.read_text() == text


def test_exposed_time_has_no_bound_on_its_gain(tmp_path):
    explanation = overlaptrace.explain(simple().write(tmp_path / "t.json"))
    (row,) = msgspec.to_builtins(explanation.exposed)
    assert row["exposed_ns"] == 60_000
    assert "gain_bound_ns" not in row
    assert "gain_bound_ns" not in explanation_csv(explanation)
