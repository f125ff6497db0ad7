from functools import cache

import pytest

from tests.graph.programs import graph_of, run_steps


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the traces of a step of `programs`. Each is written once."""

    @cache
    def written(step, *, waits="recorded", recorded=None, **machine):
        folder = tmp_path_factory.mktemp("job")
        return run_steps(step, **machine).write(folder, waits=waits, ranks=recorded)

    return written


@pytest.fixture(scope="session")
def traced(folder_of):
    """Gives the graph of those traces, which all tests share."""
    return cache(lambda step, **options: graph_of(folder_of(step, **options)))
