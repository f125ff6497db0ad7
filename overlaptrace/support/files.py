"""Writes a file so that a failure leaves the old one, or none, and never half of the new."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# What a killed process may have left, in a folder that also holds other people's files.
TEMPORARY_NAME = re.compile(r"\.overlaptrace-\w+\.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`, which becomes `path` if the block succeeds.

    The block may make a file or a folder there. Processes on several nodes may do so at once.
    """
    temporary = path.with_name(f".overlaptrace-{os.urandom(8).hex()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        shutil.rmtree(temporary) if temporary.is_dir() else temporary.unlink(missing_ok=True)
