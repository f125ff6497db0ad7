"""A run folder that the ranks of a user's job write together, with no word between them.

Each rank claims a file of its own. Whichever finishes rewrites the manifest from all of those,
so the run can be analysed while the job goes on, and no rank ever waits for another.
"""

import hashlib
import os
import statistics
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from overlaptrace.model.results import Overhead
from overlaptrace.profiling.in_job.plan import CapturePlan, Steps
from overlaptrace.profiling.in_job.profilers.base import RankInfo
from overlaptrace.profiling.signals import is_another_process
from overlaptrace.runs import folder as folders
from overlaptrace.runs.folder import MANIFEST_NAME, UNFINISHED_MARKER, Manifest, read_manifest

_CLAIMS = ".ranks"


class Claim(msgspec.Struct, frozen=True, kw_only=True):
    job: str | None = None
    owner: str | None = None
    pid: int = 0
    saved: bool = False
    overhead: Overhead = Overhead()
    notes: list[str] = []


def own_claim(plan: CapturePlan, **fields: Any) -> Claim:
    return Claim(job=job_identity(), owner=plan.owner, pid=os.getpid(), **fields)


def job_identity() -> str | None:
    """A digest that the tasks of one srun or mpirun share."""
    names = ("SLURM_STEP_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
    values = [os.environ.get(name) for name in names]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12] if any(values[:2]) else None


def median_ns(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return round(statistics.median(known)) if known else None


class SharedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.traces = folders.launch_folder(path, 0)
        self._claims = path / _CLAIMS
        self._provenance: tuple[dict[str, str], str | None, str] | None = None

    def refuse_an_earlier_run(self) -> None:
        """Before a job starts. Tasks of the same srun may be ahead, but no other job."""
        jobs = {claim.job for claim in self.claims().values()}
        if (jobs or self._holds_a_run()) and (None in jobs or jobs != {job_identity()}):
            raise folders.occupied(self.path)

    def claim(self, plan: CapturePlan, subject: RankInfo) -> bool:
        """False if another process under the same `record` has this rank."""
        rival = self.claims().get(subject.rank)
        if rival is not None and rival.owner is not None and rival.owner == plan.owner:
            if rival.saved or is_another_process(rival.pid):
                return False
            (self._claims / str(subject.rank)).unlink(missing_ok=True)  # The rank was restarted.
        if self._holds_a_run() and not self._claims.is_dir():
            raise folders.occupied(self.path)
        # A peer may have finished already, but would have described the same job.
        earlier, ours = read_manifest(self.path), self._manifest(plan, subject)
        fields = ("profiler", "world_size", "profiled_ranks", "settings")
        if earlier and any(getattr(earlier, name) != getattr(ours, name) for name in fields):
            raise folders.occupied(self.path)
        folders.make_folder(self.path)
        folders.make_folder(self._claims)
        text = msgspec.json.encode(own_claim(plan)).decode()
        if not folders.create_once(self._claims / str(subject.rank), text):
            raise folders.occupied(self.path)
        if earlier is None:
            folders.mark_unfinished(self.path)
        folders.make_folder(self.traces)
        return True

    def publish(self, plan: CapturePlan, subject: RankInfo, own: Claim) -> None:
        folders.write_json(self._claims / str(subject.rank), own)
        written = None
        # Another rank may publish meanwhile, and its manifest must not be replaced by an older.
        while self.trace_files() and (claims := self.claims()) != written:
            saved = [claim for claim in claims.values() if claim.saved]
            overhead = Overhead(
                profiled_step_ns=median_ns(each.overhead.profiled_step_ns for each in saved),
                unprofiled_step_ns=median_ns(each.overhead.unprofiled_step_ns for each in saved),
            )
            manifest = msgspec.structs.replace(
                self._manifest(plan, subject),
                overhead=None if overhead == Overhead() else overhead,
                notes=list(dict.fromkeys(note for each in saved for note in each.notes)),
            )
            folders.finish(self.path, manifest)
            written = claims

    def release(self, rank: int) -> None:
        """Gives up a claim that came to nothing. The last to go leaves no run behind."""
        (self._claims / str(rank)).unlink(missing_ok=True)
        if not self.claims() and not self.trace_files():
            (self.path / UNFINISHED_MARKER).unlink(missing_ok=True)
            folders.remove_if_empty(self._claims, self.traces)

    def claims(self) -> dict[int, Claim]:
        found = {}
        for path in sorted(self._claims.glob("[0-9]*")):
            # A claim can be given up, or still be empty, as it is read.
            with suppress(FileNotFoundError, ValueError, msgspec.DecodeError):
                found[int(path.name)] = msgspec.json.decode(path.read_bytes(), type=Claim)
        return found

    def trace_files(self) -> list[Path]:
        return sorted(self.traces.glob("rank*"))

    def _holds_a_run(self) -> bool:
        return (self.path / MANIFEST_NAME).exists() or any(self.path.glob("launch-*/*"))

    def _manifest(self, plan: CapturePlan, subject: RankInfo) -> Manifest:
        self._provenance = self._provenance or (
            folders.versions(),
            folders.git_commit(),
            folders.now(),
        )
        versions, commit, created = self._provenance
        span, chosen = plan.span, plan.ranks
        return Manifest(
            settings={"skip": span.skip, "steps": span.count}
            if isinstance(span, Steps)
            else {"duration": span.duration_s},
            device="cuda" if subject.cuda else "cpu",
            profiler=plan.profiler,
            world_size=subject.world_size,
            profiled_ranks=chosen and [rank for rank in chosen if rank < subject.world_size],
            versions=versions,
            git_commit=commit,
            created=created,
        )
