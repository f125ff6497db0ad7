"""Makes a job that runs in a worktree use that commit's code, and checks that it did."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

CHECKOUT_FILE = "checkout.json"
# Names a file that a process of the job has read from the user's checkout.
_WRONG_READ_FILE = "wrong-read"


@dataclass(frozen=True)
class Checkout:
    ref: str
    original: str
    """The user's own checkout."""
    worktree: str
    packages: dict[str, str]
    """The commit's top-level Python packages, each with its folder relative to the root."""
    changed: list[str]
    """The tracked files in which the user's checkout differs from the commit."""

    def write(self, scratch: Path) -> None:
        (scratch / CHECKOUT_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, scratch: Path) -> "Checkout | None":
        path = scratch / CHECKOUT_FILE
        return cls(**json.loads(path.read_text())) if path.exists() else None

    def counterpart(self, path: str) -> Path | None:
        """The place in the worktree for a path of the user's checkout, if the commit has it."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self.original) or real.is_relative_to(self.worktree):
            return None
        moved = Path(self.worktree, real.relative_to(self.original))
        return moved if os.path.exists(moved) else None  # noqa: PTH110 - never raises

    def redirect_imports(self) -> None:
        """Points editable installs and PYTHONPATH at the worktree."""
        sys.path[:] = [str(self.counterpart(entry) or entry) for entry in sys.path]
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """Finds in the worktree what an editable install's own finder finds in the checkout."""
        if path is not None or name == "torch" or PathFinder.find_spec(name) is not None:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.has_location and spec.origin:
                moved = self.counterpart(spec.origin)
                depth = 1 if spec.submodule_search_locations else 0
                return PathFinder.find_spec(name, [str(moved.parents[depth])]) if moved else None
        return None

    def rival_files(self) -> list[str]:
        """The paths in the checkout of files of which the commit has another version."""
        in_commit = (each for each in self.changed if Path(self.worktree, each).exists())
        return [str(Path(self.original, each)) for each in in_commit]

    def watch_reads(self, scratch: Path) -> None:
        """Notes it if this process reads the checkout's version of a file that the commit changes.

        A path can come from anywhere, such as a configuration file, so not all are redirected.
        """
        paths = set(self.rival_files())
        names = {path.rpartition(os.sep)[2] for path in paths}

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event != "open" or not isinstance(arguments[0], str | bytes | os.PathLike):
                return
            path = os.fsdecode(arguments[0])
            if path.rpartition(os.sep)[2] in names and not arguments[2] & os.O_WRONLY:
                with suppress(OSError, ValueError):
                    if (real := os.path.realpath(path)) in paths:
                        (scratch / _WRONG_READ_FILE).write_bytes(os.fsencode(real))

        sys.addaudithook(audit)

    def wrong_file(self, scratch: Path) -> str | None:
        """A message if the job has used one of the project's files from outside the worktree."""
        if problem := self._wrong_import():
            return problem
        if not (scratch / _WRONG_READ_FILE).exists():
            return None
        return (
            f"the job reads {os.fsdecode((scratch / _WRONG_READ_FILE).read_bytes())}, from your "
            f"checkout and not from {self.ref}, where it differs. So a commit would be compared "
            "with itself. Reach that file by a relative path."
        )

    def _wrong_import(self) -> str | None:
        files = {
            name: file
            for name, module in list(sys.modules.items())
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
            and os.path.isabs(file)  # noqa: PTH117 - thousands of modules
            and not name.startswith(__package__)
        }
        for file in files.values():
            if self.counterpart(file) is not None:
                return (
                    f"the job runs {file}, from your checkout and not from {self.ref}, so a commit "
                    "would be compared with itself. Reach that code by a relative path."
                )
        for package, folder in self.packages.items():
            if package in files and self._is_a_copy(package, folder, files):
                return (
                    f"the job imports {package} from {Path(files[package]).parent}, an installed "
                    f"copy, and not from {self.ref}, so a commit would be compared with itself. "
                    f"Install it with `pip install -e`, or set "
                    f"PYTHONPATH={Path(self.original, folder).parent}."
                )
        return None

    def _is_a_copy(self, package: str, folder: str, files: dict[str, str]) -> bool:
        """Whether most of an outside package's modules are the project's: names alone can clash."""
        root = Path(files[package]).parent
        if root.resolve().is_relative_to(self.worktree):
            return False
        loaded = [
            Path(file).relative_to(root)
            for name, file in files.items()
            if name.partition(".")[0] == package and Path(file).is_relative_to(root)
        ]
        known = [
            each
            for each in loaded
            if any(Path(top, folder, each).exists() for top in (self.worktree, self.original))
        ]
        return 2 * len(known) > len(loaded)
