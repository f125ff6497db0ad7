"""The workloads' own tests of their results, run again with this folder's `device`."""

# ruff: noqa: F401
import pytest

from tests.workloads.test_layernorm_validation import (
    test_each_pass_sees_the_updated_parameters_whatever_the_margin,
)
from tests.workloads.test_linear import test_outputs_and_gradients_match_a_plain_block
from tests.workloads.test_moe_collectives import (
    test_sums_are_in_rank_order_through_buffers_and_through_the_fallback,
)
from tests.workloads.test_moe_layer import test_outputs_and_gradients_match_one_process
from tests.workloads.test_mtp_numerics import (
    test_a_rank_that_gets_no_tokens,
    test_bfloat16,
    test_mxfp8,
    test_one_stage,
    test_options,
    test_other_pipelines,
    test_two_stages_of_two_chunks,
)
from tests.workloads.test_mxfp8_linear import (
    test_a_block_matches_a_plain_one_with_quantised_products,
    test_layers_match_the_single_process_products,
    test_layers_survive_many_patterns_of_delay,
    test_the_variants_agree_bit_for_bit,
)
from tests.workloads.test_runtime_collectives import test_values

pytestmark = pytest.mark.usefixtures("nccl")
