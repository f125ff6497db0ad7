"""Every variant of every workload, for @pytest.mark.parametrize(("case", "variant"), VARIANTS)."""

import pytest

from gpu_check.cases import TWO_RANKS
from gpu_check.jobs.outcomes import workload_of

VARIANTS = [
    pytest.param(case, variant, id=f"{name}-{number}-{variant}")
    for name, cases in TWO_RANKS.items()
    for number, case in enumerate(cases)
    for variant in workload_of(case).variants
]
