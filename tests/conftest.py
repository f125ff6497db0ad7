"""Fixtures for what a machine may lack, and isolation from the user's own cache and terminal."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent.parent
RUN_RANKS = ("examples", "gpu_check", "profiling", "workloads")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def missing(reason):
    """Skip, except where everything is meant to be installed."""
    if os.environ.get("OVERLAPTRACE_TESTS_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(ROOT / "tests" / folder) for folder in RUN_RANKS):
        item.add_marker("alone")


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("gpu")
    if marker is not None:
        import torch

        needed = marker.args[0] if marker.args else 1
        # The count alone does not show that CUDA starts, which an old driver prevents.
        if not torch.cuda.is_available() or torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("COLUMNS", raising=False)
        patch.setenv("OVERLAPTRACE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_traces():
    """The folder of real public traces, which is not part of the repository."""
    for folder in (ROOT.parent / "shared" / "traces", ROOT / ".traces"):
        if folder.is_dir():
            return folder
    return missing("the real traces are not in ../shared/traces or .traces: run make traces")


@pytest.fixture(scope="session")
def nsys():
    path = os.environ.get("OVERLAPTRACE_NSYS") or shutil.which("nsys")
    if not path:
        missing("nsys is not on PATH and OVERLAPTRACE_NSYS is not set")
    return path


@pytest.fixture(scope="session")
def chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        missing("chromium is not on PATH and CHROMIUM is not set")
    return path


@pytest.fixture(scope="session")
def firefox():
    """The browser and its driver."""
    browser = os.environ.get("FIREFOX") or shutil.which("firefox") or shutil.which("firefox-esr")
    driver = os.environ.get("GECKODRIVER") or shutil.which("geckodriver")
    if not (browser and driver):
        missing("firefox and geckodriver are not on PATH, and FIREFOX and GECKODRIVER are not set")
    return browser, driver
