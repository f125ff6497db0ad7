"""Coverage-guided fuzzing of the readers. Needs `pip install atheris`.

    python benchmarks/fuzz.py NEW_CORPUS tests/fixtures/cases -max_total_time=600

Any input must give figures or an InputError. Format comes from content, so the seeds decide
which reader is reached: add archives and compressed files to reach those.
Turn whatever it finds into a test in tests/parsers.
"""

import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

import atheris

import overlaptrace

with atheris.instrument_imports(include=["overlaptrace"]):
    for package in ("overlaptrace.parsers", "overlaptrace.runs", "overlaptrace.tables"):
        for module in walk_packages(import_module(package).__path__, f"{package}."):
            import_module(module.name)
    from overlaptrace.model.settings import Settings

SETTINGS = Settings(cache=False, jobs=1)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "input"

        def read(content: bytes) -> None:
            path.write_bytes(content)
            with suppress(overlaptrace.InputError):
                summary = overlaptrace.analyze(path, settings=SETTINGS).summary
                assert 0 <= summary.hidden_ns <= min(summary.comm_ns, summary.compute_ns)
                # This reads the host's events too, which must change no figure.
                trace = overlaptrace.load(path, settings=SETTINGS)
                assert overlaptrace.analyze(trace).summary == summary

        atheris.Setup(sys.argv, read)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
