"""A workload computes on the device what it does on a CPU, under random stalls."""

import pytest

from reference_workloads.runtime import random_delays
from tests.workloads.cases import FOUR_RANKS, TWO_RANKS
from tests.workloads.outcomes import largest_error, run_steps, workload_of
from tests.workloads.ranks import run_on_new_ranks, run_on_ranks

pytestmark = pytest.mark.usefixtures("nccl")


def _outcomes(device, case, variants, seed):
    with random_delays(seed):
        return {variant: run_steps(case, variant, device) for variant in variants}


def assert_as_on_a_cpu(case, by_rank, note):
    # The variants of a workload differ only in their order of work.
    baseline = workload_of(case).baseline
    expected = run_on_ranks(_outcomes, len(by_rank), case, [baseline], None)
    error, tensor, variant = max(
        (*largest_error(outcome, on_cpu[baseline]), variant)
        for outcomes, on_cpu in zip(by_rank, expected, strict=True)
        for variant, outcome in outcomes.items()
    )
    note(f"within {error:.1g} of the CPU ({case.tolerance:g} allowed)")
    assert error <= case.tolerance, f"{variant}: '{tensor}' differs by {error:.2g} of its norm"


@pytest.mark.parametrize("name", TWO_RANKS)
def test_every_variant_matches_the_cpu(device, name, note):
    for case in TWO_RANKS[name]:
        variants = list(workload_of(case).variants)
        assert_as_on_a_cpu(case, run_on_ranks(_outcomes, 2, case, variants, 1, device=device), note)


def test_a_pipeline_matches_the_cpu_with_one_hardware_queue(device, note):
    """With one queue on the device, launches in different orders on two ranks hang."""
    (case,) = FOUR_RANKS["pipeline"]
    arguments = case, list(workload_of(case).variants), 1
    variables = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    by_rank = run_on_new_ranks(_outcomes, 4, *arguments, device=device, variables=variables)
    assert_as_on_a_cpu(case, by_rank, note)
