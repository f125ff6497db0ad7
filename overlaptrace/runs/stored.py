"""Decodes the JSON files that overlaptrace stores, and checks their format version."""

from pathlib import Path
from typing import TypeVar

import msgspec

from overlaptrace.support.errors import InputError

_S = TypeVar("_S", bound=msgspec.Struct)


def decode_stored(path: Path, text: str, model: type[_S], remedy: str) -> _S:
    try:
        return msgspec.json.decode(text, type=model, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError.about(path, "damaged", f"damaged: {error}.", remedy) from None


def check_version(path: Path, version: int | None, known: int) -> None:
    if version is None or version < 1:
        raise InputError.about(
            path, "damaged", "it has no valid format version.", "Write it again."
        )
    if version > known:
        raise InputError.about(
            path,
            "wrong_format",
            f"written in format version {version}, but this release reads up to {known}.",
            "Upgrade overlaptrace.",
        )
