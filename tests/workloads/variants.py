"""Every variant of every workload, for @pytest.mark.parametrize(("case", "variant"), VARIANTS)."""

import pytest

from tests.workloads.cases import TWO_RANKS
from tests.workloads.outcomes import workload_of

VARIANTS = [
    pytest.param(case, variant, id=f"{name}-{number}-{variant}")
    for name, cases in TWO_RANKS.items()
    for number, case in enumerate(cases)
    for variant in workload_of(case).variants
]
