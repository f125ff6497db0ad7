import pytest


@pytest.fixture
def device():
    """Where a test's ranks run. tests/gpu runs the tests that use this again, on CUDA."""
    return "cpu"
