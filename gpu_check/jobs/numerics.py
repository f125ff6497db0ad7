"""A workload computes on the device what it does on a CPU, where the tests check it in full."""

import warnings
from collections.abc import Mapping

import torch

from gpu_check.cases import CASES, Case
from gpu_check.jobs.job import Job
from gpu_check.jobs.outcomes import Outcome, largest_error, run_steps, workload_of
from gpu_check.results import CheckError
from reference_workloads.runtime import random_delays


def main(job: Job, name: str) -> str:
    cases, cpu = CASES[name], torch.device("cpu")
    with job.process_group(cpu):
        # The variants of a workload differ only in their order of work.
        expected = [run_steps(case, workload_of(case).baseline, cpu) for case in cases]
    with job.process_group(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        details = [
            compare(case, _run_variants(case, job.device), outcome)
            for case, outcome in zip(cases, expected, strict=True)
        ]
    messages = {str(warning.message) for warning in caught}
    print(*messages, sep="\n")
    return "; ".join([*details, *(text for text in messages if "all-to-all instead" in text)])


def compare(case: Case, by_variant: Mapping[str, Outcome], expected: Outcome) -> str:
    """Describe the largest error of any variant; raise CheckError if it is beyond the tolerance."""
    error, tensor, variant = max(
        (*largest_error(outcome, expected), variant) for variant, outcome in by_variant.items()
    )
    if error > case.tolerance:
        raise CheckError(
            f"{variant}: '{tensor}' differs from the CPU's by {error:.2g} of its norm, "
            f"and {case.tolerance:g} is allowed"
        )
    return f"{len(by_variant)} variants within {error:.1g} of the CPU ({case.tolerance:g} allowed)"


def _run_variants(case: Case, device: torch.device) -> dict[str, Outcome]:
    with random_delays(seed=1):
        return {variant: run_steps(case, variant, device) for variant in workload_of(case).variants}
