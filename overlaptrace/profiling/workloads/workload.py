"""Finds a workload, and reads its optional parts with their defaults."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from overlaptrace.support.errors import InputError, OverlaptraceError, unknown_name

if TYPE_CHECKING:
    import torch

ENTRY_POINT_GROUP = "overlaptrace.workloads"
_FOLDER_NAME = re.compile(r"\w[\w.+=-]*")


def installed_workloads() -> dict[str, str]:
    """Each installed workload's name and its `module:attribute`."""
    return dict(
        sorted((point.name, point.value) for point in entry_points(group=ENTRY_POINT_GROUP))
    )


class Workload:
    """An installed or `module:attribute` workload, whose faults are reported as input errors."""

    def __init__(self, name: str) -> None:
        self.name = name
        installed = installed_workloads()
        if name not in installed:
            if ":" not in name:
                raise InputError(
                    f"{unknown_name('workload', name, installed)} "
                    "For one of your own, give module:attribute."
                )
            sys.path.insert(0, os.fspath(Path.cwd()))
        with self._calling("loading it"):
            self._target: Any = resolve_name(installed.get(name, name))
        self._check_contract()
        self.variants: dict[str, str] = dict(self._target.variants)
        self.summary: str = getattr(self._target, "summary", "")
        self.setting_help: Mapping[str, str] = getattr(self._target, "setting_help", {})
        self.link_rate: float | None = getattr(self._target, "link_rate", None)
        self.baseline: str = getattr(self._target, "baseline", None) or next(iter(self.variants))

    def defaults(self, device: str) -> dict[str, Any]:
        with self._calling("defaults()"):
            return dict(self._target.defaults(device)) if self._has("defaults") else {}

    def notes(self, device: str) -> list[str]:
        with self._calling("notes()"):
            return list(map(str, self._target.notes(device))) if self._has("notes") else []

    def check(self, variant: str, settings: Mapping[str, Any], ranks: int, device: str) -> None:
        if variant not in self.variants:
            raise InputError(f"{self.name}: {unknown_name('variant', variant, self.variants)}")
        if self._has("check"):
            with self._calling("check()"):
                try:
                    self._target.check(variant, settings, ranks, device)
                except ValueError as error:
                    raise InputError(f"{self.name}, variant {variant}: {error}") from None

    def build(
        self,
        variant: str,
        settings: Mapping[str, Any],
        device: "torch.device",
        link_rate: float | None,
    ) -> AbstractContextManager[Callable[[], object]]:
        built = self._target.build(variant, settings, device, link_rate)
        if not isinstance(built, AbstractContextManager):
            raise TypeError(
                "build() must return a context manager that yields the step function; "
                "a generator needs @contextlib.contextmanager"
            )
        return built

    def _has(self, method: str) -> bool:
        return getattr(self._target, method, None) is not None

    def _check_contract(self) -> None:
        variants = getattr(self._target, "variants", None)
        if not (isinstance(variants, Mapping) and variants and self._has("build")):
            raise InputError(
                f"{self.name} is not a workload: it needs `variants`, a mapping from each name "
                "to a description, and `build(variant, settings, device, link_rate)`.",
                code="bad_workload",
            )
        for variant in variants:
            if not (isinstance(variant, str) and _FOLDER_NAME.fullmatch(variant)):
                raise InputError(
                    f"{self.name}: the variant {variant!r} cannot name a folder.",
                    "Use letters, digits and _ . + = - only.",
                    code="bad_workload",
                )

    @contextmanager
    def _calling(self, what: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):  # Standard output is for the result alone.
                yield
        except OverlaptraceError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            theirs = not (frame.filename.startswith("<") or frame.name == "resolve_name")
            where = f" ({frame.filename}, line {frame.lineno})" if theirs else ""
            raise InputError(
                f"workload {self.name}: {what} failed with {type(error).__name__}: {error}{where}.",
                code="bad_workload",
            ) from error
