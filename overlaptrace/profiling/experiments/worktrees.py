"""`--ref`: each commit in a temporary git worktree, beside the user's checkout and never in it."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from overlaptrace.profiling.in_job.checkout import Checkout
from overlaptrace.profiling.provenance import git
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of, shorten

_FOLDER = "worktrees"
_SUBMODULE_MODE = "160000"
_PACKAGE_DEPTH = 3


class Repository:
    """The one around the working folder."""

    def __init__(self) -> None:
        if shutil.which("git") is None:
            raise InputError("--ref needs git, which is not on PATH.")
        found = git("rev-parse", "--show-toplevel")
        if found.returncode != 0:
            raise InputError(
                f"--ref needs a git repository, and git says of {Path.cwd()}: "
                f"{_reason(found.stderr)}. Run it from a checkout of your project."
            )
        self.root = Path(found.stdout.removesuffix("\n")).resolve()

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
            raise InputError(f"--ref {ref}: {self.root} has no such commit. {hint}")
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
    ) -> Checkout:
        worktree = (workspace / _FOLDER / commit[:12] / self.root.name).resolve()
        if not worktree.exists():
            _add_worktree(self.root, commit, worktree, workspace, say)
        if not self.working_folder(worktree).is_dir():
            raise InputError(
                f"--ref {ref}: that commit has no folder {self.working_folder(Path())}. "
                f"Run the command from {self.root}."
            )
        return Checkout(ref, str(self.root), str(worktree), _packages(worktree))

    def working_folder(self, worktree: Path) -> Path:
        return worktree / Path.cwd().resolve().relative_to(self.root)

    def translate(
        self, command: Sequence[str], checkout: Checkout, say: Callable[[str], None]
    ) -> list[str]:
        """The command for a worktree: the commit's own files, and the user's own program."""
        folder = self.working_folder(Path(checkout.worktree))
        words = []
        for position, word in enumerate(command):
            option, equals, path = word.rpartition("=") if word.startswith("-") else ("", "", word)
            if Path(path).is_absolute():
                moved = checkout.counterpart(path)
                word = f"{option}{equals}{moved}" if moved and moved.is_file() else word
            elif position == 0:
                is_committed = "/" in word and (folder / word).exists()
                word = word if is_committed else str(Path(shutil.which(word) or word).absolute())
            elif _exists(Path(path)) and not _exists(folder / path):
                missing = f"{checkout.ref} has no {path}"
                if path.endswith((".py", ".sh")):
                    raise InputError(f"--ref {missing}. Commit it, or give its absolute path.")
                say(f"{missing}. If the job reads it, give its absolute path.")
            words.append(word)
        return words


def remove_worktrees(workspace: Path) -> None:
    """Removes them from the repository's own list too, the submodules' first."""
    listing = workspace / f"{_FOLDER}.list"
    paths = listing.read_text(errors="surrogateescape").split("\0") if listing.exists() else []
    for repository, worktree in reversed(list(zip(paths[::2], paths[1::2], strict=False))):
        git("-C", repository, "worktree", "remove", "--force", "--force", worktree)


def _add_worktree(
    repository: Path, commit: str, worktree: Path, workspace: Path, say: Callable[[str], None]
) -> None:
    with (workspace / f"{_FOLDER}.list").open("a", errors="surrogateescape") as listing:
        listing.write(f"{repository}\0{worktree}\0")
    added = git("worktree", "add", "--quiet", "--detach", worktree, commit, folder=repository)
    if added.returncode != 0:
        raise InputError(
            f"{repository}: git could not check out {commit[:12]} in {worktree}: "
            f"{_reason(added.stderr)}."
        )
    for entry in git("ls-tree", "-r", "-z", commit, folder=worktree).stdout.split("\0"):
        if entry.startswith(_SUBMODULE_MODE):
            details, _, path = entry.partition("\t")
            if (repository / path / ".git").exists():
                _add_worktree(
                    repository / path, details.split()[2], worktree / path, workspace, say
                )
            else:
                say(f"The submodule {path} is not checked out here, so the job will find it empty.")


def _packages(worktree: Path) -> dict[str, str]:
    """Top-level packages near the root, as in `pkg`, `src/pkg` and `libs/core/pkg`."""
    found: dict[str, str] = {}
    for depth in range(1, _PACKAGE_DEPTH + 1):
        for marker in sorted(worktree.glob("*/" * depth + "__init__.py")):
            folder = marker.parent.relative_to(worktree)
            if not any(folder.is_relative_to(outer) for outer in found.values()):
                found.setdefault(folder.name, str(folder))
    return found


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # A word too long to be a file's name.
        return False


def _reason(stderr: str) -> str:
    return " ".join(stderr.replace("fatal: ", "").split())[:300].rstrip(".")
