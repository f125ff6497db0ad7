"""The variants of a recorded command: one for each commit and combination of swept values."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from overlaptrace.profiling.experiments.sweeps import fill_in, folder_names, read_sweeps
from overlaptrace.profiling.experiments.worktrees import Repository
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.launch.command import check_program
from overlaptrace.profiling.launch.supervisor import Variant
from overlaptrace.profiling.options import manifest_settings
from overlaptrace.profiling.provenance import git_commit, storable, without_secrets
from overlaptrace.runs.folder import Manifest, RunFolder
from overlaptrace.support.errors import InputError

# Lets a job that runs in a worktree reach untracked files.
CHECKOUT_VARIABLE = "OVERLAPTRACE_CHECKOUT"


class Design:
    """What is to be compared. Making one checks all that can be checked without a folder."""

    def __init__(self, command: Sequence[str], sweeps: Sequence[str], refs: Sequence[str]) -> None:
        self.is_sweep = bool(sweeps)
        self.has_variants = bool(sweeps or refs)
        self._command = command
        self._repository = Repository() if refs else None
        if len(set(refs)) < len(refs):
            raise InputError("a --ref is given twice. For more launches use --repeats.")
        self._commits = {ref: self._repository.resolve(ref) for ref in refs if self._repository}
        combinations = read_sweeps(sweeps)
        sides: Sequence[str | None] = refs or [None]
        self._cases = [(ref, values) for ref in sides for values in combinations]
        for program in {fill_in(command[:1], values)[0] for values in combinations}:
            check_program(program)

    def __len__(self) -> int:
        return len(self._cases)

    def warnings(self) -> list[str]:
        if self._repository is None:
            return []
        found = [self._repository.uncommitted_warning()]
        if len(self._commits) > 1 and len(set(self._commits.values())) == 1:
            found.append(f"{' and '.join(self._commits)} are the same commit.")
        return list(filter(None, found))

    def variants(
        self, out: Path, plan: CapturePlan, workspace: Path, say: Callable[[str], None]
    ) -> list[Variant]:
        """The base first. Commits are checked out in `workspace`."""
        names, head = folder_names(self._cases), git_commit()
        variants = []
        for name, (ref, values) in zip(names, self._cases, strict=True):
            command, environment = fill_in(self._command, values), dict(values)
            manifest = Manifest(
                variant=name or None,
                baseline=names[0] or None,
                command=without_secrets(command, os.environ | values),
                ref=ref and storable(ref),
                swept={key: _shown(key, value) for key, value in values.items()},
                settings=manifest_settings(plan),
                profiler=plan.profiler,
                git_commit=self._commits[ref] if ref else head,
            )
            checkout = working_folder = None
            if ref is not None and self._repository is not None:
                checkout = self._repository.check_out(ref, self._commits[ref], workspace, say)
                command = self._repository.translate(command, checkout, say)
                working_folder = self._repository.working_folder(Path(checkout.worktree))
                environment |= {"PWD": str(working_folder), CHECKOUT_VARIABLE: checkout.original}
            variants.append(
                Variant(
                    name=name,
                    folder=RunFolder(out / name),
                    manifest=manifest,
                    command=command,
                    environment=environment,
                    working_folder=working_folder,
                    checkout=checkout,
                )
            )
        return variants


def _shown(name: str, value: str) -> str:
    return without_secrets([f"{name}={value}"], os.environ)[0].partition("=")[2]
