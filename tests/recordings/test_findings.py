"""On real jobs over gloo, `explain` leads with the fault, and prices it as its fix turned out.

The healthy twin has no such finding. `benchmarks/live_findings.py` counts how often that holds on
new recordings, with all the noise of the machine.
"""

from functools import cache

import pytest

import overlaptrace
from tests.analysis.knobs import foreign_knobs
from tests.recordings.catalogue import FAULTS, FROZEN, PLANTED, WORKLOAD_FAULTS

pytestmark = pytest.mark.slow
each_fault = pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.faulty)
FACTOR = 2


@cache
def explained(name):
    return overlaptrace.explain(FROZEN / name)


def planted_in(name):
    return [finding.code for finding in explained(name).findings if finding.code in PLANTED]


@each_fault
def test_the_fault_leads_and_no_other_is_found(fault):
    explanation = explained(fault.faulty)
    first = explanation.findings[0]
    assert (first.code, first.limit) == (fault.code, None)
    assert [code for code in planted_in(fault.faulty) if code != fault.code] == []
    assert {rank for each in explanation.findings for rank in each.ranks} == set(fault.ranks)
    assert set(explanation.frameworks) == set(fault.frameworks)
    remedies = [finding.remedy for finding in explanation.findings]
    assert [knob for each in remedies for knob in foreign_knobs(each, fault.frameworks)] == []


@each_fault
def test_the_healthy_twin_has_no_straggler_and_no_planted_finding(fault):
    assert [code for code in planted_in(fault.healthy) if code != fault.true_of_twin] == []


def time_without_compute(name):
    """Of a step. The cores' speed drifts between launches by as much as a gain."""
    budget = explained(name).summary.budget
    return budget.step_ns - budget.compute_ns


def is_near_the_rerun(fault, gain_ns):
    measured = time_without_compute(fault.faulty) - time_without_compute(fault.healthy)
    return 0 < measured / FACTOR <= gain_ns <= measured * FACTOR


@pytest.mark.parametrize("fault", WORKLOAD_FAULTS, ids=lambda fault: fault.faulty)
def test_a_workloads_predicted_gain_is_that_of_its_optimised_variant(fault):
    assert is_near_the_rerun(fault, explained(fault.faulty).findings[0].predicted_gain_ns)


def test_guessing_that_all_exposed_time_goes_would_fail_for_most_workloads():
    guesses = [explained(fault.faulty).summary.budget.exposed_ns for fault in WORKLOAD_FAULTS]
    assert sum(map(is_near_the_rerun, WORKLOAD_FAULTS, guesses)) < len(guesses) / 2


@pytest.mark.parametrize(
    ("name", "gain_ms"), [("mesh-slow-loader", 1000), ("tutorial-before", 150)]
)
def test_a_slow_loader_is_named_and_costs_as_long_as_it_sleeps(name, gain_ms):
    first = explained(name).findings[0]
    assert "DataLoader" in first.message
    assert "num_workers" in first.remedy
    assert first.predicted_gain_ns == pytest.approx(gain_ms * 1e6, rel=0.1)


def test_the_collectives_of_a_late_rank_are_mostly_waiting_for_it():
    (row,) = explained("tutorial-before").collectives
    assert row.straggler == 1
    assert row.wait_ns > row.transfer_ns


def test_fsdp_is_told_how_to_prefetch():
    first = explained("fsdp-no-prefetch").findings[0]
    assert first.axis == "fsdp"
    assert "set_modules_to_forward_prefetch" in first.remedy


def test_a_heavy_stage_is_named_and_a_balanced_pipeline_keeps_its_bubble():
    first = explained("pipeline-heavy-stage").findings[0]
    assert (first.axis, first.message[:8]) == ("pp", "Stage 1 ")
    assert [each.code for each in explained("pipeline").findings] == ["pipeline_bubble"]


def test_small_buckets_leave_little_of_what_one_bucket_could_gain():
    before, after = (
        sum(
            each.predicted_gain_ns
            for each in explained(name).findings
            if each.code == "late_gradient_all_reduce"
        )
        for name in ("ddp-one-bucket", "ddp-small-buckets")
    )
    assert after < before / 4
