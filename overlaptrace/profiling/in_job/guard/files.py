"""Decides which files a job may change, and where what it writes goes instead."""

import os
import re
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from .ledger import Ledger, has_checkpoint_name, is_inside

# Locks, and what compilers and installers keep. Their other programs must see every change.
_UNGUARDED = re.compile(
    r"^/(proc|sys)/|[./_]lock$"
    r"|/(__pycache__|site-packages|torch_extensions|torchinductor_[^/]*|\.triton)/"
)
_DISTRIBUTED_CHECKPOINT = re.compile(r"\.distcp$|\.metadata(\.tmp)?$")
# A larger file that is opened for update is a data set, which numpy maps so by default.
_MOST_COPIED_BYTES = 64 * 2**20

# Taken before `calls` replaces them.
_mkdir, _symlink, _unlink = os.mkdir, os.symlink, os.unlink


def locate(path: Any, folder_fd: int | None = None, *, follow: bool = False) -> str:
    """A path as the ledger spells it. Without `follow`, a symbolic link stands for itself."""
    text = os.fsdecode(path)
    if folder_fd is not None:
        text = os.path.join(f"/proc/self/fd/{folder_fd}", text)
    folder, name = os.path.split(text.rstrip(os.sep))
    if follow or name in ("", os.curdir, os.pardir):
        return os.path.realpath(text)
    return os.path.join(os.path.realpath(folder), name)


class Files:
    def __init__(self, scratch: Path) -> None:
        self.ledger = Ledger(scratch)
        self._scratch = os.path.realpath(scratch)

    def is_watched(self, path: str) -> bool:
        return not (is_inside(path, self._scratch) or _UNGUARDED.search(path))

    def is_guarded(self, path: str) -> bool:
        """Whether something is there that the job did not make."""
        if not (self.is_watched(path) and os.path.lexists(path)):
            return False
        if not (os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)):
            return False
        self.ledger.refresh()
        # What another program puts in one of the job's folders is the job's too.
        return not any(str(each) in self.ledger.made for each in (path, *Path(path).parents))

    def note_made(self, path: str) -> None:
        if self.is_watched(path):
            self.ledger.add("made", path)

    def for_reading(self, path: Any) -> Any:
        if not self.ledger.diverted or isinstance(path, int):
            return path
        return self.ledger.diverted.get(locate(path, follow=True), path)

    def for_writing(self, path: str, flags: int) -> str:
        """Where to write in place of `path`."""
        if not self.is_watched(path):
            return path
        self.ledger.refresh()
        is_hidden = path in self.ledger.hidden
        if (own := self.ledger.diverted.get(path)) is not None and not is_hidden:
            # A link there leads to another file, which may be guarded too.
            return self._copy_aside(path, flags) if os.path.islink(own) else own
        if not os.path.lexists(path):
            is_checkpoint = self.ledger.has_saved and has_checkpoint_name(path)
            if flags & os.O_CREAT and (is_checkpoint or _DISTRIBUTED_CHECKPOINT.search(path)):
                return self._link_aside(path)
            return path
        if not self._would_lose_data(path) or (flags & os.O_EXCL and not is_hidden):
            return path
        if is_hidden:
            return self._copy_aside(path, flags | os.O_TRUNC)
        is_large = os.stat(path).st_size > _MOST_COPIED_BYTES
        only_updates = not flags & os.O_TRUNC and (flags & os.O_APPEND or is_large)
        if only_updates and not has_checkpoint_name(path):
            return path
        return self._copy_aside(path, flags)

    def for_saving(self, path: Any) -> str:
        """Where a saver is to write its tensors in place of `path`."""
        place = locate(path, follow=True)
        self.note_saving(place)
        if self.is_watched(place) and not os.path.lexists(place):
            return self._link_aside(place)
        return self.for_writing(place, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def note_saving(self, path: str = "") -> None:
        if path or not self.ledger.has_saved:
            self.ledger.add("saved", path)

    def divert(self, path: str) -> str:
        """A place for the job's own version of a guarded file."""
        aside = self.ledger.diverted.get(path) or self.aside(path)
        with suppress(FileNotFoundError):
            _unlink(aside)
        self.ledger.add("diverted", path, aside)
        return aside

    def aside(self, path: str) -> str:
        """A new place in the scratch folder, with the same name."""
        folder = os.path.join(self.ledger.folder, uuid.uuid4().hex)
        _mkdir(folder)
        return os.path.join(folder, os.path.basename(path))

    def _copy_aside(self, path: str, flags: int) -> str:
        """The job's own version of a file, with as much in it as opening it would leave."""
        aside = self.aside(path)
        if not flags & os.O_TRUNC:
            shutil.copyfile(path, aside)
        elif not flags & os.O_CREAT:
            Path(aside).touch()
        self.ledger.add("diverted", path, aside)
        return aside

    def _link_aside(self, path: str) -> str:
        """A new checkpoint is a link, which any program can follow, and no later job."""
        if not os.path.isdir(os.path.dirname(path)):
            return path  # The job gets the error that it would have got.
        aside = self.aside(path)
        try:
            _symlink(aside, path)
        except OSError:  # The file system has no links, or the saver is about to fail.
            return path
        self.ledger.add("made", path)
        self.ledger.add("saved", path)
        return aside

    def _would_lose_data(self, path: str) -> bool:
        state = os.stat(path)
        if not stat.S_ISREG(state.st_mode) or not (state.st_size or has_checkpoint_name(path)):
            return False
        return state.st_nlink > 1 or self.is_guarded(path)
