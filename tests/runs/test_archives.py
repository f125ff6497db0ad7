"""tar and zip archives, as the folders that they hold."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from overlaptrace import InputError
from overlaptrace.model.settings import Limits
from overlaptrace.runs import archives
from overlaptrace.runs.discovery import discover, split_history
from tests.traces import cli, codes, simple

RANKS = {f"rank{n}.json": simple(n, 2, hidden=10 + n).text().encode() for n in range(2)}


def tar(path, members, mode="w"):
    """A member is its content, or a TarInfo's attributes."""
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
            else:
                for key, value in content.items():
                    setattr(entry, key, value)
                archive.addfile(entry)
    return path


def zip_(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


either_kind = pytest.mark.parametrize("make", [tar, zip_])


def hidden(*paths):
    return [rank.hidden_ns // 1000 for rank in overlaptrace.analyze(*paths).ranks]


def run(prefix, hidden, **manifest):
    return {
        f"{prefix}/manifest.json": json.dumps(
            {"format_version": 1, "workload": "w", **manifest}
        ).encode(),
        f"{prefix}/launch-0/t.json": simple(hidden=hidden).text().encode(),
    }


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "a" / "scratch").mkdir(parents=True)
    return tmp_path / "a" / "scratch"


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_it_gives_the_figures_of_its_folder(tmp_path, kind):
    for rank in range(2):
        simple(None, hidden=10 + rank, pid=rank).write(tmp_path / f"traces/rank{rank}/t.json")
    packed = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "traces")
    before = sorted(tmp_path.rglob("*"))
    assert overlaptrace.analyze(packed).ranks == overlaptrace.analyze(tmp_path / "traces").ranks
    assert sorted(tmp_path.rglob("*")) == before


@either_kind
@pytest.mark.parametrize("prefix", ["./", "a/b/c/d/e/f/g/h/", "traces\\"])
def test_wrapping_folders_and_litter(tmp_path, make, prefix):
    members = {prefix + name + ".gz": gzip.compress(text) for name, text in RANKS.items()}
    litter = {"__MACOSX/rank0.json": b"\0\5", prefix + "._rank0.json": b"\0\5"}
    assert hidden(make(tmp_path / "x", members | litter)) == [10, 11]


@either_kind
def test_variants(tmp_path, make):
    members = run("runs/a", 90, variant="a", baseline="b", link={"bytes_per_s": 1e6})
    members |= run("runs/b", 20, variant="b", baseline="b", link={"bytes_per_s": 1e6})
    path = make(tmp_path / "runs.bin", members)
    comparison = overlaptrace.compare(path)
    assert (comparison.base.name, comparison.candidates[0].candidate.name) == ("b", "a")
    assert "emulated_link" in codes(overlaptrace.analyze(path / "runs/a/launch-0/t.json"))
    with pytest.raises(InputError, match=r"runs\.bin/runs/a and .*runs\.bin/runs/b differ"):
        overlaptrace.analyze(path)
    with pytest.raises(InputError, match=r"runs\.bin/runs/c: no such file"):
        overlaptrace.analyze(path / "runs/c")


@pytest.mark.slow
def test_a_report_of_variants(tmp_path):
    path = zip_(tmp_path / "r.zip", run("old", 20, variant="old") | run("new", 90, variant="new"))
    done = cli("report", path, "-o", tmp_path / "r.html")
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "r.html").read_text()
    assert ("20.0" in page, "90.0" in page) == (True, True)


def test_saved_results(tmp_path):
    saved = msgspec.json.encode(overlaptrace.analyze(simple().write(tmp_path / "t.json")))
    path = zip_(tmp_path / "h.zip", {"h/10.json": saved, "h/9.json": saved} | run("h/11", 5))
    history = split_history(path, Limits())
    assert history == [path / "h/9.json", path / "h/10.json", path / "h/11"]
    assert [hidden(each) for each in history] == [[40], [40], [5]]


@either_kind
@pytest.mark.parametrize(
    "members",
    [
        {"d/rank1.json": b""},
        {"d/rank1.json": b'{"schemaVersion": 1, "deviceProperties": []'},
        {"d/rank1.json": RANKS["rank0.json"], "d/rank0.json": RANKS["rank0.json"]},
    ],
    ids=["found", "read", "placed"],
)
def test_errors_name_the_member(tmp_path, make, members):
    with pytest.raises(InputError, match=r"x\.bin/d/rank1\.json") as refusal:
        overlaptrace.analyze(make(tmp_path / "x.bin", members))
    assert "archive-" not in str(refusal.value)


def test_a_changed_archive_is_read_again(tmp_path):
    assert hidden(tar(tmp_path / "x", RANKS)) == [10, 11]
    assert hidden(tar(tmp_path / "x", {"rank0.json": simple(hidden=77).text().encode()})) == [77]


def test_in_a_folder_it_is_read_only_if_nothing_else_is(tmp_path):
    inner = tar(tmp_path / "inner", RANKS, "w:gz").read_bytes()
    (tmp_path / "f").mkdir()
    zip_(tmp_path / "f/artifact.zip", {"traces.tar.gz": inner})
    zip_(tmp_path / "f/checkpoint.pt", RANKS)
    assert hidden(tmp_path / "f") == [10, 11]
    simple().write(tmp_path / "f/t.json")
    assert hidden(tmp_path / "f") == [40]
    (warning,) = overlaptrace.analyze(tmp_path / "f").warnings
    assert "passed over artifact.zip" in warning.message


def test_nesting_ends(tmp_path):
    members = RANKS
    for _ in range(4):
        members = {"in.zip": zip_(tmp_path / "x.zip", members).read_bytes()}
    with pytest.raises(InputError, match=r"x\.zip/in\.zip/in\.zip: .*deep in other archives"):
        overlaptrace.analyze(tmp_path / "x.zip")


@either_kind
def test_nothing_is_written_outside_its_folder(tmp_path, scratch, make):
    members = {"../../rank0.json": RANKS["rank0.json"], f"{tmp_path}/abs": b"x", "..\\..\\w": b"x"}
    if make is tar:
        members |= {
            "out": {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)},
            "out/through": b"x",
            "hard": {"type": tarfile.LNKTYPE, "linkname": str(tmp_path / "x")},
            "pipe": {"type": tarfile.FIFOTYPE},
            "device": {"type": tarfile.CHRTYPE},
        }
    else:
        link = zipfile.ZipInfo("out")
        link.external_attr = 0o120777 << 16
        members |= {link: str(tmp_path).encode(), "out/through": b"x"}
    inputs = discover([make(tmp_path / "x", members)], Limits(), scratch)
    assert [file.shown for file in inputs.files] == [tmp_path / "x/rank0.json"]
    assert "passed over out" in inputs.warnings[0].message
    (root,) = scratch.iterdir()
    outside = {path for path in tmp_path.rglob("*") if not path.is_relative_to(root)}
    assert outside == {tmp_path / "x", scratch, scratch.parent}
    assert all((p.is_file() or p.is_dir()) and not p.is_symlink() for p in root.rglob("*"))


@either_kind
def test_limits(tmp_path, scratch, make, monkeypatch):
    path = make(tmp_path / "x", RANKS | {f"{n}.bin": bytes(40_000) for n in range(5)})
    with pytest.raises(InputError, match=r"x: holds more than 100,000 bytes"):
        discover([path], Limits(max_trace_bytes=100_000), scratch)
    assert sum(each.stat().st_size for each in scratch.rglob("*.*")) <= 100_000
    monkeypatch.setattr(archives, "MOST_MEMBERS", 6)
    with pytest.raises(InputError, match="more than 6 members"):
        discover([path], Limits(), scratch)


def test_a_huge_tar_header_is_refused(tmp_path):
    path = tar(tmp_path / "x", {"a": {"pax_headers": {"comment": "x" * (5 << 20)}}}, "w:gz")
    with pytest.raises(InputError, match="header is too long"):
        overlaptrace.analyze(path)


def test_large_members_are_written_whole_only_if_they_are_traces(tmp_path, scratch):
    trace = simple().text().encode() + b" " * (6 << 20)
    path = zip_(tmp_path / "x", {"t.json": trace, "weights.bin": bytes(30 << 20)})
    (file,) = discover([path], Limits(), scratch).files
    assert file.path.read_bytes() == trace
    assert file.path.with_name("weights.bin").stat().st_size < 5 << 20


@pytest.mark.parametrize("past_first_member", [0, 100, 700])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_cut_tar_keeps_its_whole_files(tmp_path, past_first_member, compressed):
    content = tar(tmp_path / "x", RANKS).read_bytes()
    cut = content.index(b"rank1.json") + past_first_member
    content = gzip.compress(content, 0)[: cut + 15] if compressed else content[:cut]
    (tmp_path / "x").write_bytes(content)
    assert hidden(tmp_path / "x") == [10]
    assert "cut_off" in codes(overlaptrace.analyze(tmp_path / "x"))


@either_kind
def test_an_archive_with_no_whole_file_is_refused(tmp_path, make):
    path = make(tmp_path / "x", RANKS)
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(InputError, match="x: the archive is cut off"):
        overlaptrace.analyze(path)


@either_kind
@given(st.lists(st.tuples(st.integers(0, 2600), st.integers(0, 255)), max_size=4))
def test_a_mutated_archive_gives_files_or_a_refusal(tmp_path, scratch, make, changes):
    content = bytearray(make(tmp_path / "x", RANKS).read_bytes())
    for at, byte in changes:
        content[-at % len(content) if make is zip_ else at] = byte
    (tmp_path / "x").write_bytes(content)
    try:
        files = discover([tmp_path / "x"], Limits(), scratch).files
    except InputError as error:
        assert str(tmp_path / "x") in str(error)  # noqa: PT017 - one of two right outcomes
    else:
        assert all(file.path.is_relative_to(scratch) for file in files)


def hard_link(to):
    return {"type": tarfile.LNKTYPE, "linkname": to}


def test_traces_that_are_hard_links(tmp_path):
    members = {f"a/{name}": content for name, content in RANKS.items()}
    members |= {"b/rank0.json": hard_link("a/rank0.json"), "b/rank1.json": RANKS["rank1.json"]}
    members |= {"b/latest.json": hard_link("b/rank1.json"), "b/lost.json": hard_link("absent")}
    path = tar(tmp_path / "runs.tar.gz", members, "w:gz")
    assert hidden(path / "b") == [10, 11]
    assert hidden(path) == [10, 11, 10, 11]
    [warning] = overlaptrace.analyze(path / "b").warnings
    assert "passed over b/lost.json: " in warning.message
