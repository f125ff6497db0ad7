"""Makes an Nsight report fit for a run folder, which may be published.

nsys stores every process's environment and command line. They are erased from the export. The
report's own format is closed, so one that seems to hold a secret is kept somewhere private.
"""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from platformdirs import user_data_path

from overlaptrace.parsers.nsight.binary import export_sqlite
from overlaptrace.profiling.redaction import seem_to_hold_a_secret
from overlaptrace.support.errors import InputError
from overlaptrace.support.files import replacing

_ERASED = {
    "META_DATA_CAPTURE": "name GLOB 'PROCESS_*:ENVIRONMENT*' OR name GLOB 'PROCESS_*:ARGUMENT*'",
    "TARGET_INFO_SYSTEM_ENV": "name = 'DeviceEnvironment'",
    # A process's environment is one string, with a zero byte after each variable.
    "StringIds": "instr(CAST(value AS BLOB), x'00')",
}


def export_report(
    nsys: str, report: Path, say: Callable[[str], None], *, has_secrets: bool
) -> None:
    try:
        with replacing(report.with_suffix(".sqlite")) as export:
            export_sqlite(nsys, report, export)
            # A script may have set variables that this process does not have.
            has_secrets |= seem_to_hold_a_secret([], _erase_environment(export))
    except InputError as error:
        say(str(error))
    except sqlite3.Error as error:
        say(f"{report}: its export could not be written: {error}. Is the disk full?")
    if has_secrets or seem_to_hold_a_secret([], os.environ):
        try:
            where = _move_to_private_folder(report)
        except OSError as error:
            say(f"Do not publish {report}: it holds secrets, and cannot be moved: {error}.")
        else:
            say(
                "nsys stores the job's environment and command, which seem to hold a secret. "
                f"So its own report is kept out of the run folder, in {where}"
            )


def _erase_environment(export: Path) -> dict[str, str]:
    """Returns the variables that it held."""
    variables: dict[str, str] = {}
    with closing(sqlite3.connect(export, isolation_level=None)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if "StringIds" in tables:
            query = f"SELECT CAST(value AS BLOB) FROM StringIds WHERE {_ERASED['StringIds']}"
            for (block,) in database.execute(query):
                entries = (os.fsdecode(each).partition("=") for each in block.split(b"\0"))
                variables |= {name: value for name, _, value in entries}
        for table in tables & _ERASED.keys():
            database.execute(f"UPDATE {table} SET value = '' WHERE {_ERASED[table]}")
        database.execute("VACUUM")  # Copies of the rows lie in the unused parts of pages.
    return variables


def _move_to_private_folder(report: Path) -> Path:
    reports = user_data_path("overlaptrace", appauthor=False) / "reports"
    reports.mkdir(parents=True, exist_ok=True)
    run, launch = report.absolute().parts[-3:-1]
    return Path(shutil.move(report, tempfile.mkdtemp(prefix=f"{run}-{launch}-", dir=reports)))
