"""The `overlapped-linear` workload: a transformer block with `ub_tp_comm_overlap` off and on."""

from dataclasses import dataclass

from reference_workloads.definition import setting
from reference_workloads.overlapped_linear.config import ParallelConfig
from reference_workloads.overlapped_linear.settings import BlockSettings, block_workload


@dataclass(frozen=True)
class Settings(BlockSettings):
    sequence_parallel: bool = setting(True, "shard tokens between layers; overlapped needs it")


def _config(variant: str, settings: Settings) -> ParallelConfig:
    return ParallelConfig(
        sequence_parallel=settings.sequence_parallel,
        ub_tp_comm_overlap=variant == "overlapped",
        ub_tp_comm_overlap_cfg=settings.ub_tp_comm_overlap_cfg,
    )


WORKLOAD = block_workload(
    summary="Tensor-parallel linears whose all-gathers and reduce-scatters overlap their GEMMs",
    variants={
        "baseline": "ub_tp_comm_overlap off: six of a block's ten collectives hold up a GEMM",
        "overlapped": "ub_tp_comm_overlap on: ring-exchange, pipelined and bulk overlap",
    },
    settings=Settings,
    configure=_config,
    link_rate=100e6,
)
