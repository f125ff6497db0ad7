import pytest

from tests.conftest import ROOT, missing


@pytest.fixture(scope="session")
def real_links():
    """The folder of public nccl-tests results, which is not part of the repository."""
    folder = ROOT.parent / "shared" / "links"
    return folder if folder.is_dir() else missing("the nccl-tests logs are not in ../shared/links")
