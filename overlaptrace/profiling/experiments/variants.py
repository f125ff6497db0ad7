"""The variants of a recorded command: one for each commit and combination of swept values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from overlaptrace.profiling.emulation import describe
from overlaptrace.profiling.experiments.fingerprints import Fingerprinter
from overlaptrace.profiling.experiments.redirection import Redirection
from overlaptrace.profiling.experiments.sweeps import (
    combinations,
    fill_in,
    folder_names,
    read_sweeps,
)
from overlaptrace.profiling.experiments.worktrees import Repository
from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.launch.command import check_program
from overlaptrace.profiling.launch.supervisor import Variant
from overlaptrace.profiling.options import manifest_settings
from overlaptrace.profiling.provenance import git_commit
from overlaptrace.profiling.redaction import (
    seem_to_hold_a_secret,
    shown_command,
    shown_values,
    storable,
)
from overlaptrace.runs.folder import RunFolder
from overlaptrace.runs.manifest import Manifest
from overlaptrace.support.errors import InputError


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
        swept = read_sweeps(sweeps)
        shown = {name: shown_values(name, values, command) for name, values in swept.items()}
        self._hidden = [name for name in swept if shown[name] != list(map(storable, swept[name]))]
        sides: Sequence[str | None] = refs or [None]
        pairs = list(zip(combinations(swept), combinations(shown), strict=True))
        self._cases = [(ref, values, labels) for ref in sides for values, labels in pairs]
        for program in {fill_in(command[:1], values)[0] for values, _ in pairs}:
            check_program(program)

    def __len__(self) -> int:
        return len(self._cases)

    def warnings(self) -> list[str]:
        found: list[str | None] = [
            f"The values of {name} could be secrets, so they are not stored. They are called "
            "hidden-1, hidden-2 and so on, in the order given."
            for name in self._hidden
        ]
        if self._repository is not None:
            found.append(self._repository.uncommitted_warning())
        if len(self._commits) > 1 and len(set(self._commits.values())) == 1:
            found.append(f"{' and '.join(self._commits)} are the same commit.")
        return list(filter(None, found))

    def variants(
        self, out: Path, plan: CapturePlan, workspace: Path, say: Callable[[str], None]
    ) -> list[Variant]:
        """The base first. Commits are checked out in `workspace`."""
        names = folder_names([(ref, labels) for ref, _, labels in self._cases])
        head, fingerprinter = git_commit(), Fingerprinter(runs_commits=bool(self._commits))
        worktrees = {
            ref: self._repository.check_out(ref, commit, workspace, say)
            for ref, commit in self._commits.items()
            if self._repository is not None
        }
        redirections = {ref: Redirection(own.checkout, out, say) for ref, own in worktrees.items()}
        variants = []
        for name, (ref, values, labels) in zip(names, self._cases, strict=True):
            command = fill_in(self._command, values)
            manifest = Manifest(
                variant=name or None,
                baseline=names[0] or None,
                command=shown_command(fill_in(self._command, labels)),
                ref=ref and storable(ref),
                swept=labels,
                fingerprint=fingerprinter.take(command, values),
                settings=manifest_settings(plan),
                emulation=describe(plan.emulation) if plan.emulation else None,
                profiler=plan.profiler,
                git_commit=self._commits[ref] if ref else head,
            )
            variant = Variant(
                name=name,
                folder=RunFolder(out / name),
                manifest=manifest,
                command=command,
                environment=values,
                has_secrets=bool(self._hidden) or seem_to_hold_a_secret(command, {}),
            )
            if ref is not None:
                redirection = redirections[ref]
                variant = replace(
                    variant,
                    command=redirection.command(command),
                    environment=redirection.environment(values),
                    working_folder=redirection.working_folder,
                    worktree=worktrees[ref],
                )
            variants.append(variant)
        return variants
