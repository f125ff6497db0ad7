"""Tells a task of an srun from a command that was typed in Slurm's interactive shell."""

import os

# Slurm's step for the shell of salloc.
_INTERACTIVE_STEP = "4294967290"


def is_srun_task() -> bool:
    return "SLURM_STEP_ID" in os.environ and not is_in_shell()


def is_in_shell() -> bool:
    """Whether the step is that of `srun --pty bash` or of salloc."""
    if os.environ.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return True
    # The tasks of an srun that is started from such a shell inherit its port.
    return "SLURM_PTY_PORT" in os.environ and (os.isatty(0) or task_count() == "1")


def task_count() -> str:
    return os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")
