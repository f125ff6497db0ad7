"""The grid of a persistent kernel: as many blocks as fit on the SMs that it may use."""

import math
from dataclasses import dataclass

WARP_SIZE = 32
MAX_KERNEL_HIDDEN = 16384
# The same on every NVIDIA GPU since Volta.
_REGISTERS_PER_SM = 65536
_REGISTER_UNIT = 256
_SCHEDULERS_PER_SM = 4
# The driver's own share of each block, since Ampere.
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Capacity:
    """How many blocks of one kernel a device holds at once."""

    sms: int
    blocks_per_sm: int

    def grid(self, margin: int, rows: int, hidden: int) -> int:
        """Blocks to launch: a full device less the margin, and no block without rows."""
        if not 0 <= margin < self.sms:
            raise ValueError(
                f"an SM margin of {margin} does not fit a device with {self.sms} SMs; "
                f"use 0 to {self.sms - 1}"
            )
        passes = math.ceil(rows / rows_per_pass(hidden))
        return max(1, min((self.sms - margin) * self.blocks_per_sm, passes))


MODELLED = Capacity(sms=132, blocks_per_sm=4)
"""What stands in for a GPU on a CPU. The SM count is an H100's."""


def check_row_fits(hidden: int) -> None:
    """The Triton kernels hold a whole row in one block's registers."""
    if hidden > MAX_KERNEL_HIDDEN:
        raise ValueError(
            f"hidden={hidden} is too wide for the Triton kernels; use at most {MAX_KERNEL_HIDDEN}"
        )


def rows_per_pass(hidden: int) -> int:
    """Rows that a block takes at a time. One short row would leave its threads idle."""
    return 4 if hidden <= 2048 else 1


def resident_blocks(
    *, warps: int, registers: int, shared_bytes: int, sm_threads: int, sm_shared_bytes: int
) -> int:
    """Blocks that fit on one SM, given a kernel's registers per thread and shared memory.

    With four warps or more, threads run out before the hardware's limit on blocks applies.
    """
    warp_registers = math.ceil(registers * WARP_SIZE / _REGISTER_UNIT) * _REGISTER_UNIT
    warps_per_scheduler = _REGISTERS_PER_SM // _SCHEDULERS_PER_SM // warp_registers
    return max(
        1,
        min(
            sm_threads // (warps * WARP_SIZE),
            warps_per_scheduler * _SCHEDULERS_PER_SM // warps,
            sm_shared_bytes // (shared_bytes + _RESERVED_SHARED_BYTES),
        ),
    )
