"""Takes one launch from the reports of this node's ranks into the run folder."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from msgspec.structs import replace

from overlaptrace.model.results import Overhead
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.nsight_reports import export_report
from overlaptrace.profiling.launch.reports import by_rank
from overlaptrace.profiling.provenance import launcher_task
from overlaptrace.runs.folder import Claim, RunFolder
from overlaptrace.runs.manifest import Manifest
from overlaptrace.support.errors import InputError, JobError

OTHER_NODES_S = 60


class LostPeerError(JobError):
    """A launch failed here only because it failed on another node or launcher."""


class LaunchWriter:
    def __init__(
        self, folder: RunFolder, launch: int, manifest: Manifest, plan: CapturePlan
    ) -> None:
        self.files: list[Path] = []
        """This node's traces in the run folder."""
        self.problem: InputError | None = None
        """Why the folder could not be written."""
        self.meeting_place = folder.meeting_place(launch)
        self._folder, self._launch, self._plan = folder, launch, plan
        self._manifest = replace(manifest, created=datetime.now(UTC).isoformat(timespec="seconds"))
        self._claims: dict[int, Claim] = {}
        self._seen_elsewhere: set[int] = set()

    def update(self, reports: Sequence[Report], *, publish: bool, succeeded: bool = False) -> None:
        """Claims the ranks that are being captured. With `publish`, moves their traces in."""
        if self.problem is not None:
            return
        try:
            self._update(by_rank(reports), publish, succeeded)
        except InputError as error:
            self.problem = error
        except OSError as error:
            folder = self._folder.path
            self.problem = InputError(
                f"{folder} could not be written: {error.strerror}.",
                code="cannot_write",
                file=folder,
            )

    def is_measured(self, report: Report) -> bool:
        """Whether the rank needs no more steps."""
        return report.outcome == "saved" and (report.timed or self._plan.duration_s is not None)

    def all_are_measured(self, world_size: int) -> bool:
        """Whether every chosen rank is, on every node."""
        claims = self._read_claims()
        return all(
            rank in claims and claims[rank].stage != "capturing"
            for rank in self._plan.chosen_ranks(world_size)
        )

    def wait_for_other_nodes(self, condition: Callable[[Claim], bool]) -> None:
        """A rank that has claimed its place is still at work, or has been lost."""
        deadline = time.monotonic() + OTHER_NODES_S
        while not all(map(condition, self._read_claims().values())) and time.monotonic() < deadline:
            time.sleep(0.2)

    def check_other_nodes(self) -> None:
        """Raises if a rank of another node has given up its claim."""
        if lost := self._seen_elsewhere - set(self._read_claims()):
            raise LostPeerError(f"rank {min(lost)} failed on another node. See its output.")

    def export_reports(self, say: Callable[[str], None], has_secrets: bool) -> None:
        """Writes an SQLite file beside each Nsight report."""
        for report in self.files:
            if report.suffix == ".nsys-rep" and self._plan.nsys is not None:
                export_report(self._plan.nsys, report, say, has_secrets=has_secrets)

    def release(self) -> None:
        """Gives up the claims that came to nothing."""
        for rank, claim in list(self._claims.items()):
            if not (claim.published and self.files):
                self._folder.release(self._launch, rank)
                del self._claims[rank]

    def _update(self, ranks: dict[int, Report], publish: bool, succeeded: bool) -> None:
        for rank, report in ranks.items():
            if rank not in self._claims:
                self._describe(report)
                claim = Claim(task=launcher_task())
                self._folder.claim(self._launch, rank, claim, self._manifest)
                self._claims[rank] = claim
            for file in map(Path, report.files if publish else ()):
                if file.name not in (kept.name for kept in self.files):
                    self.files.append(self._folder.add_trace(self._launch, file))
        changed = False
        for rank, report in ranks.items():
            stage = "measured" if self.is_measured(report) else "capturing"
            claim = replace(
                self._claims[rank],
                stage="succeeded" if succeeded else stage,
                # Under Nsight a rank's part lies in the file of the last rank to finish.
                published=report.outcome == "saved" and bool(self.files),
                overhead=Overhead(**{n: getattr(report, n) for n in Overhead.__struct_fields__}),
                peak_memory_bytes=report.peak_memory_bytes,
                notes=list(report.notes),
            )
            if claim != self._claims[rank]:
                self._folder.update_claim(self._launch, rank, claim)
                self._claims[rank], changed = claim, True
        if changed:
            self._read_claims()
            if self.files:
                self._folder.publish(self._launch, self._manifest)

    def _read_claims(self) -> dict[int, Claim]:
        claims = self._folder.claims(self._launch)
        self._seen_elsewhere |= claims.keys() - self._claims.keys()
        return claims

    def _describe(self, report: Report) -> None:
        """Adds to the manifest what only the job knows."""
        versions = dict(report.versions)
        with suppress(PackageNotFoundError):
            versions["overlaptrace"] = version("overlaptrace")
        self._manifest = replace(
            self._manifest,
            device="cuda" if report.cuda else "cpu",
            profiler=self._plan.profiler,
            world_size=report.world_size,
            profiled_ranks=self._plan.ranks and self._plan.chosen_ranks(report.world_size or 0),
            versions=versions,
            frameworks=self._manifest.frameworks | report.frameworks,
            frameworks_in_use=sorted(
                {*self._manifest.frameworks_in_use, *report.frameworks_in_use}
            ),
        )
