import os
import sys

import pytest

from overlaptrace.cli.main import main
from tests.profiling.commands import job_path


@pytest.fixture(autouse=True)
def torch_of_jobs(request, monkeypatch):
    """Jobs import the stand-in for torch, unless the test is marked `real_torch`."""
    is_real = request.node.get_closest_marker("real_torch") is not None
    monkeypatch.setenv("PYTHONPATH", job_path(real_torch=is_real))


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path):
    """Calls the command in this process, which spares the imports of a new one."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:  # noqa: PT012
            # `run` hands its own search path on to the ranks.
            first = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            patch.setattr(sys, "path", [*filter(None, first), *sys.path])
            main(list(map(str, arguments)))
        return stopped.value.code, *capfd.readouterr()

    return call
