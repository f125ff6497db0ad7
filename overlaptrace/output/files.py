"""Writes the files that a user asked for."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from overlaptrace.support.errors import InputError
from overlaptrace.support.files import replacing


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields the path to write to, so that a failure leaves the old file or none."""
    try:
        if path.exists() and not path.is_file() and not path.is_dir():
            yield path  # A pipe or /dev/stdout is written in place.
        else:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            with replacing(path.resolve()) as temporary:
                yield temporary
    except OSError as error:
        raise InputError(
            f"{path}: cannot write it: {error.strerror or error}. Choose another output path."
        ) from None


def write_text(path: Path, text: str) -> None:
    with writing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def refuse_to_overwrite(output: Path, inputs: Iterable[Path]) -> None:
    """Input is never written to, whatever name it is reached by."""
    if output.is_file() and any(path.is_file() and output.samefile(path) for path in inputs):
        raise InputError(f"{output}: this is one of the inputs. Choose another output path.")
    if output.is_file() and output.suffix == ".toml":
        raise InputError(f"{output}: this is a settings file. Choose another output path.")
