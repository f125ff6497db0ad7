"""The device of the GPU tests, and their folder. They need only torch and pytest.

See docs/gpu-check.md.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.gpu.report import Report, why_no_gpu
from tests.workloads.ranks import RankError, run_on_ranks


def pytest_addoption(parser):
    group = parser.getgroup("make gpu-check")
    group.addoption("--out", type=Path, metavar="DIR", help="a new folder for report and traces")
    group.addoption("--rehearse", action="store_true", help="run the GPU tests on a CPU")
    group.addoption("--analyse", type=Path, metavar="DIR", help="only read an earlier run's traces")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    out, rehearse, earlier = map(config.getoption, ("--out", "--rehearse", "--analyse"))
    if earlier and not (earlier / "traces").is_dir():
        pytest.exit(f"{earlier} has no traces; give --analyse the folder of an earlier run", 2)
    if out is None:
        return
    if out.exists() and (out.is_file() or any(out.iterdir())):
        pytest.exit(f"{out} is not an empty folder; give a new one with --out", 2)
    if not (rehearse or earlier) and (reason := why_no_gpu()):
        pytest.exit(f"nothing was checked: {reason}. --rehearse runs the tests on a CPU", 2)
    config.option.xmlpath = str(out / "results.xml")
    config.pluginmanager.register(Report(out, rehearse=rehearse, earlier=earlier))


def pytest_itemcollected(item):
    item.add_marker("gpu")


@pytest.fixture(scope="session")
def device(pytestconfig):
    """`cuda`, or `cpu` in a rehearsal."""
    if pytestconfig.getoption("--analyse"):
        pytest.skip("--analyse only reads traces")
    if pytestconfig.getoption("--rehearse"):
        return "cpu"
    if reason := why_no_gpu():
        pytest.skip(f"needs a GPU: {reason}")
    return "cuda"


@pytest.fixture
def on_gpu(device):
    if device != "cuda":
        pytest.skip("a CPU cannot rehearse this")


def _all_reduce(device):
    token = torch.ones(1, device=device)
    dist.all_reduce(token)
    return token.item()


@pytest.fixture(scope="session")
def nccl_failure(device):
    """Why two ranks cannot talk to each other, or None."""
    try:
        run_on_ranks(_all_reduce, 2, device=device, timeout=90)
    except RankError as error:
        return str(error)
    return None


@pytest.fixture
def nccl(nccl_failure):
    """Keeps a broken NCCL from holding every test for its whole time limit."""
    if nccl_failure:
        pytest.skip("NCCL does not work here; see test_collectives")


@pytest.fixture(scope="session")
def capture_once(pytestconfig, tmp_path_factory):
    """Gives the folder of the named traces. `make(folder)` fills it, unless an earlier run did."""
    earlier = pytestconfig.getoption("--analyse")
    root = earlier or pytestconfig.getoption("--out") or tmp_path_factory.mktemp("gpu")

    def folder_of(name, make):
        folder = root.resolve() / "traces" / name
        if not earlier:
            make(folder)
        elif not folder.exists():
            pytest.skip(f"{earlier} has no {name}")
        return folder

    return folder_of


@pytest.fixture(scope="session")
def installed():
    """Skips where overlaptrace's own dependencies are missing."""
    for name in ("polars", "msgspec", "click"):
        pytest.importorskip(name, reason="needs overlaptrace's dependencies")


@pytest.fixture
def note(request):
    """Puts what a test measured beside it in the report."""
    return lambda text: request.node.user_properties.append(("measured", text))
