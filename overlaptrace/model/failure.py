"""An error, as `--format json` gives it under the key `error`."""

from msgspec import Struct


class Failure(Struct, frozen=True):
    code: str
    message: str
    """All that standard error says, the remedy included if the error has one of its own."""
    file: str | None
    remedy: str
    exit_code: int
