"""Puts the guard in front of Python's own calls that write, rename and delete files."""

import builtins
import io
import os
import pathlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import update_wrapper
from types import SimpleNamespace
from typing import Any

from .files import Files, locate
from .ledger import is_inside

_NAMES = (
    *("open", "truncate", "remove", "unlink", "rmdir", "rename", "replace"),
    *("mkdir", "symlink", "link", "chmod", "utime", "listdir", "scandir"),
)
_os = SimpleNamespace(**{name: getattr(os, name) for name in _NAMES})
_open = io.open
_WRITES = os.O_WRONLY | os.O_RDWR
_FLAGS_OF_MODE = {
    "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "x": os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    "a": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
    "+": os.O_RDWR,
}


def guard_calls(files: Files) -> None:
    calls = _Calls(files)
    builtins.open = io.open = _Builtin(_open, calls.open_stream)
    accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 has bound them already.
    for name in _NAMES:
        original = getattr(_os, name)
        guarded = _Builtin(original, getattr(calls, name))
        setattr(os, name, guarded)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supported:
                supported.add(guarded)
        if hasattr(accessor, name):
            setattr(accessor, name, io.open if name == "open" else guarded)


class _Builtin:
    """Stands for a built-in function: unlike one in Python, it does not bind as a method."""

    def __init__(self, original: Callable[..., Any], guarded: Callable[..., Any]) -> None:
        update_wrapper(self, original)
        self._guarded, self._name = guarded, original.__name__
        self.__module__ = "io" if original is _open else "os"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._guarded(*arguments, **options)

    def __reduce__(self) -> str:
        return self._name


class _Calls:
    """The arguments have the names that Python gives them."""

    def __init__(self, files: Files) -> None:
        self._files, self._ledger = files, files.ledger

    def open_stream(self, file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
        if isinstance(file, int) or options.get("opener"):  # An opener calls os.open.
            return _open(file, mode, *more, **options)
        flags = 0
        for letter in mode:
            flags |= _FLAGS_OF_MODE.get(letter, 0)
        stream = self._opening(file, flags, None, lambda path: _open(path, mode, *more, **options))
        # Scripts go on to rename a file by the name that it gives.
        raw = getattr(stream, "buffer", stream)
        getattr(raw, "raw", raw).name = os.fspath(file)
        return stream

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        return self._opening(path, flags, dir_fd, lambda p: _os.open(p, flags, mode, dir_fd=dir_fd))

    def truncate(self, path: Any, length: int) -> None:
        if isinstance(path, int):
            _os.truncate(path, length)
        else:
            self._opening(
                path,
                os.O_RDWR if length else os.O_WRONLY | os.O_TRUNC,
                None,
                lambda place: _os.truncate(place, length),
            )

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        place = locate(path, dir_fd)
        if self._files.is_guarded(place) and not _is_folder(place):
            self._ledger.add("hidden", place)
            return
        aside = self._only_copy_behind(place)
        _os.unlink(path, dir_fd=dir_fd)
        self._note_deleted(place, aside)

    remove = unlink

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        place = locate(path, dir_fd)
        if self._files.is_guarded(place) and _is_folder(place) and not self.listdir(place):
            self._ledger.add("hidden", place)
            return
        _os.rmdir(path, dir_fd=dir_fd)
        self._note_deleted(place, None)

    def replace(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        source, target = locate(src, src_dir_fd), locate(dst, dst_dir_fd)
        if source == target or not os.path.lexists(source):
            _os.replace(source, target)
        elif self._files.is_guarded(source):
            self._copy_by_links(source, target)
            self._ledger.add("hidden", source)
        elif self._files.is_guarded(target) and self._can_replace(source, target):
            self._move_aside(source, target)
        else:
            aside = self._only_copy_behind(target)
            _os.replace(source, target)
            self._note_deleted(target, aside)
            if self._files.is_watched(target):
                self._ledger.add("moved", source, target + os.sep * _is_folder(target))

    rename = replace

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._making(locate(path, dir_fd), lambda: _os.mkdir(path, mode, dir_fd=dir_fd))

    def symlink(self, src: Any, dst: Any, *more: Any, **options: Any) -> None:
        place = locate(dst, options.get("dir_fd"))
        if place in self._ledger.hidden:
            _os.symlink(os.path.join(os.path.dirname(place), src), self._files.divert(place))
        else:
            self._making(place, lambda: _os.symlink(src, dst, *more, **options))

    def link(self, src: Any, dst: Any, **options: Any) -> None:
        self._making(locate(dst, options.get("dst_dir_fd")), lambda: _os.link(src, dst, **options))

    def chmod(self, path: Any, *more: Any, **options: Any) -> None:
        _os.chmod(self._files.for_reading(path), *more, **options)

    def utime(self, path: Any, *more: Any, **options: Any) -> None:
        _os.utime(self._files.for_reading(path), *more, **options)

    def listdir(self, path: Any = None) -> Any:
        hidden = self._hidden_in(path)
        return [name for name in _os.listdir(path) if os.fsdecode(name) not in hidden]

    def scandir(self, path: Any = None) -> Any:
        if not (hidden := self._hidden_in(path)):
            return _os.scandir(path)
        with _os.scandir(path) as entries:
            return _Entries([each for each in entries if os.fsdecode(each.name) not in hidden])

    def _opening(self, path: Any, flags: int, folder: int | None, call: Callable[..., Any]) -> Any:
        if not flags & _WRITES:
            return call(path if folder is not None else self._files.for_reading(path))
        place = locate(path, folder, follow=True)
        if (instead := self._files.for_writing(place, flags)) != place:
            return call(instead)
        is_new = not os.path.lexists(place)
        opened = call(path)
        if is_new:
            self._files.note_made(place)
        return opened

    def _making(self, place: str, make: Callable[[], None]) -> None:
        """What the job has deleted is still there, so it cannot really be made again."""
        if place in self._ledger.hidden:
            self._ledger.add("restored", place)
        else:
            make()
            self._files.note_made(place)

    def _hidden_in(self, path: Any) -> set[str]:
        """A loop that deletes until few enough are left would otherwise never end."""
        if not self._ledger.hidden:
            return set()
        folder = (
            locate(os.curdir, path) if isinstance(path, int) else locate(path or "", follow=True)
        )
        parts = map(os.path.split, list(self._ledger.hidden))
        return {name for parent, name in parts if parent == folder}

    def _can_replace(self, source: str, target: str) -> bool:
        """Otherwise the system refuses the rename, and the job gets its error."""
        if _is_folder(source) != _is_folder(target):
            return False
        return not _is_folder(target) or target in self._ledger.hidden or not self.listdir(target)

    def _move_aside(self, source: str, target: str) -> None:
        """Makes the job's own file or folder its version of a guarded one."""
        if _is_folder(source):
            for name in _os.listdir(source):
                self.replace(os.path.join(source, name), os.path.join(target, name))
            self.rmdir(source)
            self._ledger.add("restored", target)
            return
        aside = self._files.divert(target)
        if (tensors := self._only_copy_behind(source)) is not None:
            _os.replace(tensors, aside)
        elif os.path.islink(source):
            _os.symlink(os.path.realpath(source), aside)
        else:
            shutil.copyfile(source, aside)
        _os.unlink(source)
        self._note_deleted(source, None)

    def _copy_by_links(self, source: str, target: str) -> None:
        """Lets the job find under a new name what it believes it has moved there."""
        if _is_folder(source):
            if not os.path.isdir(target) or target in self._ledger.hidden:
                self.mkdir(target)
            for name in self.listdir(source):
                self.replace(os.path.join(source, name), os.path.join(target, name))
            return
        # By way of the scratch folder, so that it is cleared away as a new checkpoint is.
        aside = self._files.aside(source)
        _os.symlink(self._files.for_reading(source), aside)
        link = f"{target}.{os.path.basename(os.path.dirname(aside))}"
        self.symlink(aside, link)
        self.replace(link, target)

    def _only_copy_behind(self, place: str) -> str | None:
        """The file in the scratch folder that goes with a link, so that rotation frees space."""
        if os.path.islink(place) and os.lstat(place).st_nlink == 1:
            aside = os.readlink(place)
            return aside if is_inside(aside, self._ledger.folder) else None
        return None

    def _note_deleted(self, place: str, aside: str | None) -> None:
        if place in self._ledger.made:
            self._ledger.add("deleted", place)
        if aside is not None:
            with suppress(FileNotFoundError):
                _os.unlink(aside)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterable["os.DirEntry[Any]"]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator["os.DirEntry[Any]"]:
        return self

    def __next__(self) -> "os.DirEntry[Any]":
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
