"""`--ref`: each commit in a temporary git worktree, beside the user's checkout and never in it."""

import shutil
from collections.abc import Callable
from pathlib import Path

from overlaptrace.profiling.in_job.checkout import Checkout
from overlaptrace.profiling.launch.worktree import Worktree, keep_job_files
from overlaptrace.profiling.provenance import git, git_paths
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of, shorten

_FOLDER = "worktrees"
_SUBMODULE_MODE = "160000"
_PACKAGE_DEPTH = 3


class Repository:
    """The one around the working folder."""

    def __init__(self) -> None:
        if shutil.which("git") is None:
            raise InputError("--ref needs git, which is not on PATH.", code="missing_dependency")
        found = git("rev-parse", "--show-toplevel")
        if found.returncode != 0:
            raise InputError(
                f"--ref needs a git repository, and git says of {Path.cwd()}: "
                f"{_reason(found.stderr)}.",
                "Run it from a checkout of your project.",
                code="bad_ref",
            )
        self.root = Path(found.stdout.removesuffix("\n")).resolve()
        self._changed: dict[str, list[str]] = {}

    def resolve(self, ref: str) -> str:
        found = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
        if found.returncode != 0 or found.stdout.startswith("^"):
            remote = f"origin/{ref}"
            if git("rev-parse", "--verify", "--quiet", remote).returncode == 0:
                hint = f"Did you mean {remote}?"
            elif git("rev-parse", "--is-shallow-repository").stdout.strip() == "true":
                hint = "This clone is shallow: fetch that commit first."
            else:
                hint = "Give a branch, tag or commit that has been fetched."
            raise InputError(f"--ref {ref}: {self.root} has no such commit.", hint, code="bad_ref")
        return found.stdout.strip()

    def uncommitted_warning(self) -> str | None:
        """About changed files, and new Python files."""
        status = git("status", "--porcelain", "-z", "--no-renames", folder=self.root).stdout
        entries = filter(None, status.split("\0"))
        files = [each[3:] for each in entries if not each.startswith("??") or each.endswith(".py")]
        if not files:
            return None
        return (
            f"Uncommitted changes to {count_of(len(files), 'file')} are not measured: "
            f"{shorten(', '.join(files), 120)}. --ref runs commits, so commit them first."
        )

    def check_out(
        self, ref: str, commit: str, workspace: Path, say: Callable[[str], None]
    ) -> Worktree:
        top = (workspace / _FOLDER / commit[:12]).resolve()
        # Under the checkout's whole path, a job's `../out` stays inside `top`.
        worktree = top / self.root.relative_to(self.root.anchor)
        if commit not in self._changed:
            changed = _add_worktree(self.root, commit, worktree, workspace, say)
            self._changed[commit] = [str(path.relative_to(self.root)) for path in changed]
        packages, differing = _packages(worktree), self._changed[commit]
        return Worktree(Checkout(ref, str(self.root), str(worktree), packages, differing), top)


def keep_all_job_files(workspace: Path, say: Callable[[str], None]) -> None:
    """For a launch that could not do so itself. Raises if some cannot be kept."""
    for top in (workspace / _FOLDER).glob("*/"):
        keep_job_files(top, say)


def remove_worktrees(workspace: Path) -> None:
    """Removes them from the repository's own list too, the submodules' first."""
    listing = workspace / f"{_FOLDER}.list"
    paths = listing.read_text(errors="surrogateescape").split("\0") if listing.exists() else []
    for repository, worktree in reversed(list(zip(paths[::2], paths[1::2], strict=False))):
        git("-C", repository, "worktree", "remove", "--force", "--force", worktree)


def _add_worktree(
    repository: Path, commit: str, worktree: Path, workspace: Path, say: Callable[[str], None]
) -> list[Path]:
    """Returns the files of `repository` that differ from the commit's."""
    with (workspace / f"{_FOLDER}.list").open("a", errors="surrogateescape") as listing:
        listing.write(f"{repository}\0{worktree}\0")
    added = git("worktree", "add", "--quiet", "--detach", worktree, commit, folder=repository)
    if added.returncode != 0:
        raise InputError.about(
            repository,
            "bad_ref",
            f"git could not check out {commit[:12]} in {worktree}: {_reason(added.stderr)}.",
        )
    modified = ("diff", "--name-only", "--no-renames", commit, "--")
    changed = [repository / path for path in git_paths(*modified, folder=repository)]
    for entry in git_paths("ls-tree", "-r", commit, folder=worktree):
        if entry.startswith(_SUBMODULE_MODE):
            details, _, path = entry.partition("\t")
            if (repository / path / ".git").exists():
                changed += _add_worktree(
                    repository / path, details.split()[2], worktree / path, workspace, say
                )
            else:
                say(f"The submodule {path} is not checked out here, so the job will find it empty.")
    return changed


def _packages(worktree: Path) -> dict[str, str]:
    """Top-level packages near the root, as in `pkg`, `src/pkg` and `libs/core/pkg`."""
    found: dict[str, str] = {}
    for depth in range(1, _PACKAGE_DEPTH + 1):
        for marker in sorted(worktree.glob("*/" * depth + "__init__.py")):
            folder = marker.parent.relative_to(worktree)
            if not any(folder.is_relative_to(outer) for outer in found.values()):
                found.setdefault(folder.name, str(folder))
    return found


def _reason(stderr: str) -> str:
    return " ".join(stderr.replace("fatal: ", "").split())[:300].rstrip(".")
