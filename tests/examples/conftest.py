"""The scripts in examples/, each recorded over gloo once, when a test first asks for it."""

import pytest

from tests.conftest import ROOT
from tests.profiling.commands import free_port, overlaptrace, torchrun

SKIPPED_STEPS, STEPS = 2, 5


def recording(script, ranks, *flags):
    """A session fixture that gives the run folder."""

    @pytest.fixture(scope="session")
    def run_folder(tmp_path_factory):
        out = tmp_path_factory.mktemp(script) / "run"
        job = [*torchrun(free_port(), per_node=ranks), ROOT / f"examples/{script}_train.py"]
        job += [*flags, "--steps", SKIPPED_STEPS + STEPS + 1]
        done = overlaptrace(
            "record", "--skip", SKIPPED_STEPS, "--steps", STEPS, "--out", out, "--", *job
        )
        assert done.returncode == 0, done.stderr
        return out

    return run_folder


fsdp_healthy = recording("fsdp", 2)
fsdp_no_prefetch = recording("fsdp", 2, "--no-prefetch")
mesh_healthy = recording("mesh", 4)
mesh_slow_loader = recording("mesh", 4, "--slow-loader-ms", 1000)  # On rank 3.
pipeline_healthy = recording("pipeline", 2)
pipeline_heavy_stage = recording("pipeline", 2, "--heavy", 1)
