"""A fault planted in a real job over gloo is its first finding, and its healthy twin has none."""

import pytest

import overlaptrace
from tests.analysis.knobs import foreign_knobs

pytestmark = pytest.mark.slow


def findings_of(run, frameworks):
    findings = overlaptrace.explain(run).findings
    assert [knob for each in findings for knob in foreign_knobs(each.remedy, frameworks)] == []
    return findings


def faults_in(run, frameworks):
    """The planted kinds of fault. A busy machine makes real stragglers of other kinds."""
    return [
        each.code
        for each in findings_of(run, frameworks)
        if each.code in ("missing_prefetch", "stage_imbalance") or "DataLoader" in each.message
    ]


def test_fsdp_without_prefetch(fsdp_no_prefetch):
    first = findings_of(fsdp_no_prefetch, {"fsdp2"})[0]
    assert (first.code, first.axis, first.ranks) == ("missing_prefetch", "fsdp", [])
    assert "set_modules_to_forward_prefetch" in first.remedy


def test_fsdp_with_prefetch(fsdp_healthy):
    assert faults_in(fsdp_healthy, {"fsdp2"}) == []


def test_a_mesh_with_one_slow_loader(mesh_slow_loader):
    findings = findings_of(mesh_slow_loader, {"fsdp2", "dtensor"})
    first = findings[0]
    assert (first.code, first.ranks) == ("straggler", [3])
    # Rank 1 waits for it in a gather, and rank 2 for just as long in an all-reduce.
    assert first.axis in ("fsdp", "tp")
    assert "DataLoader" in first.message
    assert "num_workers" in first.remedy
    assert first.predicted_gain_ns == pytest.approx(1e9, rel=0.2)  # The loader sleeps for 1 s.
    assert {rank for each in findings for rank in each.ranks} == {3}


def test_a_healthy_mesh(mesh_healthy):
    # This script asks for no forward prefetch, and on a CPU nothing else overlaps its gathers.
    assert set(faults_in(mesh_healthy, {"fsdp2", "dtensor"})) <= {"missing_prefetch"}


def test_a_pipeline_with_a_heavy_stage(pipeline_heavy_stage):
    first = findings_of(pipeline_heavy_stage, {"pipelining"})[0]
    assert (first.code, first.axis, first.ranks) == ("stage_imbalance", "pp", [1])
    assert first.message.startswith("Stage 1 ")


def test_a_balanced_pipeline(pipeline_healthy):
    codes = {each.code for each in findings_of(pipeline_healthy, {"pipelining"})}
    assert "pipeline_bubble" in codes
    assert "stage_imbalance" not in codes
