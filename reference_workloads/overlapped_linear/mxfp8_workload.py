"""The `mxfp8-linear` workload: the column-wise gather for wgrad, after dgrad and under it.

Test changes on data with outliers. On Gaussian data both quantised forms hold the same values, so
a wgrad that wrongly reuses the row-wise gather passes.

It follows TransformerEngine at d90ced7; later versions gather through userbuffers. Unlike there,
the GEMMs are emulated, scales are not padded, there is no E5M2, X and W are saved in high
precision, and scales and elements are two gathers.
"""

from dataclasses import dataclass
from typing import Any

from reference_workloads.overlapped_linear.config import ParallelConfig
from reference_workloads.overlapped_linear.settings import (
    BlockSettings,
    block_workload,
    other_default,
)


@dataclass(frozen=True)
class Settings(BlockSettings):
    """On a CPU, only the layer that differs between the variants.

    Ranks drift apart in every other layer, and the waits that follow drown the gather's time.
    """

    model: str = other_default("model", "fc2", cuda="block")
    sequence: int = other_default("sequence", 256, cuda=4096)
    hidden: int = other_default("hidden", 1024, cuda=4096)
    ffn: int = other_default("ffn", 4096, cuda=16384)
    heads: int = other_default("heads", 8, cuda=32)
    dtype: str = other_default("dtype", "bfloat16", cuda="bfloat16")
    ub_tp_comm_overlap_cfg: dict[str, Any] = other_default(  # noqa: RUF009 (it returns a field)
        "ub_tp_comm_overlap_cfg", {"fc2_fprop": {"method": "ring_exchange"}}, cuda={}
    )


def _config(variant: str, settings: Settings) -> ParallelConfig:
    return ParallelConfig(
        ub_tp_comm_overlap=True,
        ub_tp_comm_overlap_cfg=settings.ub_tp_comm_overlap_cfg,
        mxfp8=True,
        overlap_wgrad_gather=variant == "overlapped",
    )


WORKLOAD = block_workload(
    summary="MXFP8 linears whose second all-gather, for wgrad, runs under the dgrad GEMM",
    variants={
        "baseline": "the column-wise dY is quantised and gathered between dgrad and wgrad",
        "overlapped": "the same gather is issued from the ring's stream and runs under dgrad",
    },
    settings=Settings,
    configure=_config,
    link_rate=25e6,
    notes=["MXFP8 quantisation and the bytes sent are real; the GEMMs are emulated in float32."],
)
