"""Fixtures for what a machine may lack, and isolation from the user's own cache and terminal."""

import gc
import os
import shutil
from contextlib import suppress
from functools import cache
from itertools import permutations
from pathlib import Path

import pytest

import overlaptrace
from overlaptrace.profiling.redaction import seem_to_hold_a_secret

ROOT = Path(__file__).parent.parent

# Each pytest worker has one core, and threads that wait for a second one only waste it.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
    os.environ.setdefault(variable, "1")

# Tests that share something slow to start go to one worker. Other files go to any, each whole.
_SHARED = {
    "browser": ("dashboards/",),
    "ranks": ("workloads/", "emulation/", "recordings/test_freshness.py", "test_gpu_check.py"),
    "real traces": ("analysis/test_real_", "graph/test_real_traces.py"),
}

with suppress(ModuleNotFoundError):  # The GPU tests run without it.
    from hypothesis import HealthCheck, settings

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


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no other test, since those need more than torch."""
    folders = collection_path, ROOT / "tests/gpu"
    is_apart = not any(one.is_relative_to(other) for one, other in permutations(folders))
    return True if is_apart and config.getoption("markexpr") == "gpu" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Searching all that torch and polars define for garbage is slow, and finds none.
    gc.freeze()
    gc.set_threshold(200_000)
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        file = item.nodeid.partition("::")[0].removeprefix("tests/")
        groups = [name for name, places in _SHARED.items() if file.startswith(places)]
        item.add_marker(pytest.mark.xdist_group(groups[0] if groups else file))


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report what was frozen as leaked.


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("COLUMNS", raising=False)
        patch.setenv("OVERLAPTRACE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        # With a secret at hand, Nsight's reports are moved to the user's data folder.
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        for name, value in list(os.environ.items()):
            if seem_to_hold_a_secret([], {name: value}):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def real_traces():
    """The folder of real public traces, which is not part of the repository."""
    for folder in (ROOT.parent / "shared" / "traces", ROOT / ".traces"):
        if folder.is_dir():
            return folder
    return missing("the real traces are not in ../shared/traces or .traces: run make traces")


@pytest.fixture(scope="session")
def real_trace(real_traces):
    """Gives the named real trace, which is read once."""
    return cache(lambda name: overlaptrace.load(real_traces / name))


@pytest.fixture(scope="session")
def real_explanation(real_trace):
    return cache(lambda name: overlaptrace.explain(real_trace(name)))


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
