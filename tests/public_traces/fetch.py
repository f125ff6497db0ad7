"""Fetches the public traces that the tests read: python3 -m tests.public_traces.fetch [FOLDER]

It needs git, and nsys for the Nsight Systems reports. Traces that are already there are kept.
"""

import fnmatch
import gzip
import hashlib
import os
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from contextlib import closing
from pathlib import Path

LIST = Path(__file__).with_name("list.toml")
FOLDER = Path(__file__).parents[2] / ".traces"


class FetchError(Exception):
    pass


def run(*command):
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise FetchError(f"{command[0]} is not installed") from None
    except subprocess.CalledProcessError as error:
        raise FetchError(error.stderr.decode(errors="replace").strip()) from None


def nsys(*arguments):
    return run(os.environ.get("OVERLAPTRACE_NSYS", "nsys"), *arguments)


def unzipped(content):
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def checksum(content, scratch):
    """SHA-256 of the content or, since no two exports are alike, of an export's kernel times."""
    if content.startswith(b"SQLite format 3"):
        (scratch / "export.sqlite").write_bytes(content)
        with closing(sqlite3.connect(scratch / "export.sqlite")) as export:
            query = "SELECT start, end FROM CUPTI_ACTIVITY_KIND_KERNEL ORDER BY 1, 2"
            try:
                content = repr(export.execute(query).fetchall()).encode()
            except sqlite3.OperationalError:  # An export with no kernels is not the wanted one.
                return None
    return hashlib.sha256(content).hexdigest()


def candidates(clone, commit, pattern, scratch):
    """The uncompressed content of each file that fits the pattern, with archives opened."""
    paths = run("git", "-C", clone, "ls-tree", "-rz", "--name-only", commit).decode().split("\0")
    for path in fnmatch.filter(paths, pattern):
        file = scratch / Path(path).name
        file.write_bytes(run("git", "-C", clone, "cat-file", "blob", f"{commit}:{path}"))
        if path.endswith(".tar.gz"):
            with tarfile.open(file) as archive:
                members = (archive.extractfile(each) for each in archive if each.isfile())
                yield from (unzipped(member.read()) for member in members)
        elif path.endswith(".nsys-rep"):
            export = scratch / "report.sqlite"
            nsys("export", "--type=sqlite", "--force-overwrite=true", f"--output={export}", file)
            yield export.read_bytes()
        else:
            yield unzipped(file.read_bytes())


def fetch_source(source, folder, scratch):
    wanted = {digest: folder / name for name, digest in source["files"].items()}
    wanted = {digest: path for digest, path in wanted.items() if not path.exists()}
    if not wanted:
        return
    clone = scratch / hashlib.sha256(source["repository"].encode()).hexdigest()
    if not clone.exists():
        run("git", "clone", "--bare", "--filter=blob:none", source["repository"], clone)
    for content in candidates(clone, source["commit"], source["path"], scratch):
        if path := wanted.pop(checksum(content, scratch), None):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(".partial")
            partial.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
            partial.rename(path)
        if not wanted:
            return
    names = ", ".join(path.name for path in wanted.values())
    raise FetchError(f"no file at {source['path']} has the checksum of {names}")


def fetch(listed, folder):
    """Returns a message for each source that failed. The others are still fetched."""
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        for source in listed["sources"]:
            try:
                fetch_source(source, folder, Path(scratch))
            except FetchError as error:
                failures.append(f"{source['repository']} at {source['commit']}: {error}")
    for name, export in listed.get("kernel_tables", {}).items():
        if (folder / export).exists() and not (folder / name).exists():
            try:
                options = ("--report=cuda_gpu_trace", "--format=csv", "--quiet")
                (folder / name).write_bytes(nsys("stats", *options, folder / export))
            except FetchError as error:
                failures.append(f"{name}: {error}")
    return failures


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else FOLDER
    sys.exit("\n".join(fetch(tomllib.loads(LIST.read_text()), target)) or None)
