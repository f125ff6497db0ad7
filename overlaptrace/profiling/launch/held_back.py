"""Clears away the checkpoints that an emulated job made, and says what the guard held back."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from overlaptrace.profiling.in_job.guard.files import locate
from overlaptrace.profiling.in_job.guard.ledger import (
    HELD_BACK_FOLDER,
    Ledger,
    has_checkpoint_name,
    is_inside,
)
from overlaptrace.runs.folder import remove_if_empty

GUARD_NOTICE = (
    "An emulated job's weights are wrong, so its Python code cannot overwrite or delete your "
    "files, and its new checkpoints are discarded. Other programs (cp, rsync), native writers "
    "(HDF5, TensorStore) and uploads cannot be held back."
)
# The names by which a job that resumes finds a checkpoint's folder, and the files that point to it.
_CHECKPOINT_FOLDER = re.compile(r"checkpoint|ckpt|step|iter|epoch|^\d+$", re.IGNORECASE)
_POINTER = re.compile(r"latest|last|best|tracker", re.IGNORECASE)
_LOG = re.compile(r"\.(log|out|err|csv|jsonl)$|tfevents|^log", re.IGNORECASE)
# How files of torch.save begin, in its zip and its older format, and those of safetensors.
_TENSORS = re.compile(
    rb"PK\x03\x04.*/data\.pkl|\x80.{0,10}\x8a\x0al\xfc\x9cF|.{4}\0{4}\{\"", re.DOTALL
)
_HEAD_BYTES = 512
_LISTED = 4


@contextmanager
def holding_back(scratch: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Guards the user's files from the job that is started inside this block."""
    (scratch / HELD_BACK_FOLDER).mkdir()
    try:
        yield
    finally:
        discard_checkpoints(scratch, say)


def discard_checkpoints(scratch: Path, say: Callable[[str], None]) -> None:
    """Call it once the job has ended. It deletes only what the ledger says that the job made."""
    if not (scratch / HELD_BACK_FOLDER).exists():
        return
    with closing(Ledger(scratch)) as ledger:
        ledger.refresh()
    unwanted = _unwanted(ledger)
    discarded = set()
    for path in sorted(unwanted, reverse=True):
        if path.is_dir() and not path.is_symlink():
            remove_if_empty(path)
        else:
            try:
                path.unlink()
            except OSError as error:
                say(f"{path} could not be deleted: {error.strerror}. Do not resume from it.")
        if not os.path.lexists(path):
            discarded.add(path)
    kinds = {
        "Held back from overwriting": _listed(set(map(Path, ledger.diverted))),
        "Held back from deleting or moving": _listed(set(map(Path, ledger.hidden))),
        "Held back from saving to": _shortened(sorted(ledger.remote)),
        "Discarded what the job saved anew:": _listed(discarded),
    }
    for kind, paths in kinds.items():
        if paths:
            say(f"{kind} {paths}.")


def _unwanted(ledger: Ledger) -> set[Path]:
    """New checkpoints, with the new files beside them that would lead a later job to one."""
    made = {Path(path) for path in ledger.made if os.path.lexists(path)}
    checkpoints = {path for path in made if _is_checkpoint(path, ledger)}
    above = {folder for path in checkpoints for folder in path.parents}
    folders = {path for path in made & above if _CHECKPOINT_FOLDER.search(path.name)}

    def goes_with_one(path: Path) -> bool:
        if path.is_symlink() and _target(path) in checkpoints | (made & above):
            return True
        if _LOG.search(path.name):
            return False
        is_pointer = path.parent in above and _POINTER.match(path.name) is not None
        return is_pointer or path in above or not folders.isdisjoint(path.parents)

    # A save that failed, or that is another rank's, leaves only its folder.
    empty = {path for path in made if _CHECKPOINT_FOLDER.search(path.name) and _is_empty(path)}
    return checkpoints | empty | set(filter(goes_with_one, made))


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and not any(path.iterdir())


def _target(link: Path) -> Path:
    return Path(locate(link.parent / link.readlink()))


def _is_checkpoint(path: Path, ledger: Ledger) -> bool:
    if path.is_symlink():
        return is_inside(str(path.readlink()), ledger.folder)
    origin = ledger.made[str(path)]
    if origin == "early" or not path.is_file():
        return False
    if origin == "saver" or has_checkpoint_name(path.name):
        return True
    with suppress(OSError), path.open("rb") as file:
        return _TENSORS.match(file.read(_HEAD_BYTES)) is not None
    return False


def _listed(paths: Collection[Path]) -> str:
    """A folder stands for what is in it."""
    here = Path.cwd()
    outermost = sorted(path for path in paths if not any(each in paths for each in path.parents))
    return _shortened(
        [str(p.relative_to(here) if p.is_relative_to(here) else p) for p in outermost]
    )


def _shortened(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
