"""The gate never passes what it cannot judge; compare shows it and says so."""

import pytest
from msgspec.structs import replace

from overlaptrace.model.gate_settings import Budget, GateSettings
from overlaptrace.model.results import Emulation, Link
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.output.regression.comparison import comparison_csv, comparison_document
from overlaptrace.output.render.markdown import to_markdown
from overlaptrace.regression.compare import compare_results
from overlaptrace.support.errors import InputError
from tests.regression.results import Step, analysis, gate, steady

SILENT = Step(exposed=0, hidden=0)


def assert_refused(base, candidate, reason, **settings):
    with pytest.raises(InputError, match=reason):
        gate(base, candidate, **settings)
    comparison = compare_results(base, [candidate], GateSettings(**settings))
    (result,) = comparison.candidates
    assert (result.verdict, result.exit_code) == (None, 2)
    assert "the gate would not judge this" in to_markdown(comparison_document(comparison))
    assert len(comparison_csv(comparison).splitlines()) == 3


@pytest.mark.parametrize(
    "code",
    [
        "cut_off",
        "no_work",
        "dropped_communication",
        "opaque_graphs",
        "no_steps_matched",
        "kernels_missing",
        "overlong_row",
    ],
)
def test_a_faulty_trace_on_either_side(code):
    faulty = steady(name="faulty", warnings=[TraceWarning(code, "The details")])
    assert_refused(faulty, steady(), "faulty .* The details")
    assert_refused(steady(), faulty, "faulty .* The details")


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        (steady(SILENT, SILENT), "vanished from the steps"),
        (steady(Step(), SILENT), "vanished .* on rank 1"),
        (analysis([[[Step()]] * 2] * 4 + [[[SILENT]] * 2]), "vanished .* on ranks 0, 1"),
        (analysis([[[Step(), SILENT, SILENT]] * 2] * 5), "vanished from half or more"),
    ],
)
def test_communication_that_vanished(candidate, reason):
    assert_refused(steady(Step(), Step()), candidate, reason)


def test_dropped_events_that_were_not_communication_only_warn():
    result = gate(steady(), steady(warnings=[TraceWarning("dropped_events", "Dropped 3.")]))
    assert (result.verdict, result.warnings[0].message) == ("pass", "candidate: Dropped 3.")


def test_skipping_every_step():
    assert_refused(steady(steps=9), steady(steps=3), "only 3 steps", skip_steps=3)


def test_a_budget_that_matches_nothing():
    budgets = (Budget(label="grad", max_exposed="1s"),)
    assert_refused(steady(), steady(), "Did you mean 'grads'", budgets=budgets)


def emulated(**changes):
    fields = {"world_size": 8, "rank": 0, "links": ["h100"], "link_digest": "a"} | changes
    return steady(emulation=Emulation(**fields), world_size=fields["world_size"])


def test_allowing_other_things_does_not_set_an_emulated_run_against_a_real_one():
    assert_refused(steady(), emulated(), "real in base, emulated in", allow=("link", "world-size"))
    assert_refused(steady(), emulated(), "--allow emulation", budgets_only=True)
    other = emulated(world_size=64, links=["a100"])
    assert_refused(emulated(), other, "--allow link", allow=("world-size",))


def test_one_link_under_two_names_is_the_same():
    assert gate(emulated(links=["400Gb/s"]), emulated(links=["50GB/s"])).verdict == "pass"


def unmarked():
    whole = steady(steps=1)
    entries = [replace(each, steps=[replace(each.steps[0], host_ns=None)]) for each in whole.ranks]
    return replace(whole, ranks=entries)


@pytest.mark.parametrize(
    ("kind", "base", "candidate"),
    [
        ("device", steady(device="NVIDIA A100"), steady(device="NVIDIA H100")),
        ("world-size", steady(world_size=8), steady(world_size=16)),
        ("ranks", steady(Step(), Step()), steady()),
        ("ranks", steady(Step(), Step()), analysis([[[Step()]] * 2] * 4 + [[[Step()]]])),
        ("link", steady(link=Link(bytes_per_s=1e8)), steady(link=Link(bytes_per_s=2e8))),
        ("link", steady(link=Link(bytes_per_s=1e8)), steady()),
        ("emulation", steady(), emulated()),
        ("emulation", emulated(), steady()),
        ("world-size", emulated(), emulated(world_size=64, link_digest="b")),
        ("link", emulated(), emulated(links=["a100"], link_digest="b")),
        ("link", emulated(), emulated(link_digest="of another file with that name")),
        ("stacks", steady(), steady(stacks=True)),
        ("steps", steady(), unmarked()),
        ("steps", steady(step_marker="^iteration"), steady(step_marker="^micro")),
    ],
)
def test_sides_that_differ_unless_allowed(kind, base, candidate):
    assert_refused(base, candidate, f"--allow {kind}")
    result = gate(base, candidate, allow=(kind,))
    assert (result.verdict, result.warnings[0].code) == ("pass", "sides_differ")


def test_what_one_trace_does_not_say_is_no_mismatch():
    assert gate(steady(device="NVIDIA A100", world_size=8), steady()).verdict == "pass"
