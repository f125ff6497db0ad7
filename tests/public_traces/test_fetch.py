"""The fetching script, against a repository on this machine."""

import gzip
import hashlib
import io
import tarfile
import tomllib

import pytest

from tests.public_traces.fetch import LIST, checksum, fetch, run, unzipped

ONE, TWO = b'{"traceEvents": [1]}', b'{"traceEvents": [2]}'


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def source(tmp_path):
    """A commit with two traces, which a later commit has changed."""
    origin = tmp_path / "origin"
    (origin / "some data").mkdir(parents=True)
    (origin / "some data/a.json").write_bytes(ONE)
    (origin / "some data/b.json.gz").write_bytes(gzip.compress(TWO))
    with tarfile.open(origin / "ranks.tar.gz", "w:gz") as archive:
        for name, content in (("../up.json", ONE), ("x/two.json", TWO)):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    git = ("git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@example.com")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "-m", "Add traces")
    commit = run(*git, "rev-parse", "--short", "HEAD").decode().strip()
    (origin / "some data/a.json").write_bytes(b"changed")
    run(*git, "commit", "-am", "Change one")
    return {"repository": origin.as_uri(), "commit": commit}


@pytest.mark.parametrize("path", ["some data/*", "ranks.tar.gz"])
def test_the_checksum_picks_each_file_from_the_listed_commit(source, tmp_path, path):
    files = {"k/one.json.gz": sha256(ONE), "two.json": sha256(TWO)}
    out = tmp_path / "out"
    assert fetch({"sources": [source | {"path": path, "files": files}]}, out) == []
    assert gzip.decompress((out / "k/one.json.gz").read_bytes()) == ONE
    assert (out / "two.json").read_bytes() == TWO
    assert sorted(each.name for each in out.rglob("*")) == ["k", "one.json.gz", "two.json"]


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ({"files": {"bad.json": sha256(b"other")}}, "has the checksum of bad.json"),
        ({"commit": "0123abc"}, "0123abc"),
        ({"repository": "file:///no/such/repository"}, "does not appear to be a git repository"),
    ],
)
def test_a_failure_is_named_and_the_rest_is_fetched(source, tmp_path, fault, says):
    good = source | {"path": "some data/*", "files": {"one.json": sha256(ONE)}}
    bad = good | {"files": {"bad.json": sha256(TWO)}} | fault
    (failure,) = fetch({"sources": [bad, good]}, tmp_path / "out")
    assert says in failure
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["one.json"]


@pytest.mark.slow
def test_the_list_has_every_trace_with_its_checksum(real_traces, tmp_path):
    listed = tomllib.loads(LIST.read_text())
    files = {name: digest for each in listed["sources"] for name, digest in each["files"].items()}
    present = {
        str(path.relative_to(real_traces)): path
        for path in real_traces.glob("*/**/*")
        if path.is_file()
    }
    assert set(present) == {*files, *listed["kernel_tables"]}
    for name, digest in files.items():
        assert checksum(unzipped(present[name].read_bytes()), tmp_path) == digest, name
