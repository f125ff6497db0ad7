"""Reads `--sweep`, and gives each variant its command and a name that is safe for a folder."""

import hashlib
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from overlaptrace.profiling.in_job.plan import PROFILER_VARIABLE, SCRATCH_VARIABLE
from overlaptrace.support.errors import InputError

MAX_VARIANTS = 1000
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_UNSAFE = re.compile(r"[^A-Za-z0-9_.,+=@^~-]|^[.~-]|^(?=(written-by-)?launch-\d)|\.$")
_LONGEST_NAME = 100


def read_sweeps(texts: Sequence[str]) -> dict[str, list[str]]:
    """The values of each `NAME=A,B,...`."""
    sweeps: dict[str, list[str]] = {}
    for text in texts:
        name, equals, listed = text.partition("=")
        values = listed.split(",")
        if not (equals and _NAME.fullmatch(name)):
            fault = "expected NAME=A,B,... where NAME is letters, digits and _"
        elif name in (PROFILER_VARIABLE, SCRATCH_VARIABLE):
            fault = f"overlaptrace sets {name} itself"
        elif name in sweeps:
            fault = f"{name} is swept twice. Give all its values at once"
        elif not all(values):
            fault = "a value is empty. Look for a stray comma, or a space after one"
        elif len(set(values)) < len(values):
            fault = "a value is given twice. For more launches use --repeats"
        else:
            sweeps[name] = values
            continue
        # The values may be secrets, and this message may go to a public log.
        raise InputError(f"--sweep{f' {name}=…' if equals else ''}: {fault}.")
    if (count := math.prod(map(len, sweeps.values()))) > MAX_VARIANTS:
        raise InputError(f"the sweeps make {count:,} variants; the limit is {MAX_VARIANTS:,}.")
    return sweeps


def combinations(sweeps: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Every combination of the values, the last name changing fastest."""
    return [dict(zip(sweeps, each, strict=True)) for each in itertools.product(*sweeps.values())]


def fill_in(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replaces each `{NAME}` once; other braces, and any inside a value, stay as they are."""
    placeholder = re.compile(rf"\{{({_NAME.pattern})\}}")
    return [placeholder.sub(lambda found: values.get(found[1], found[0]), word) for word in command]


def folder_names(variants: Sequence[tuple[str | None, Mapping[str, str]]]) -> list[str]:
    """`main`, `BUCKET=25` or `origin-main,BUCKET=25`, with a digest where two could be confused."""
    labels = [
        ",".join([*([ref] if ref else []), *(f"{name}={value}" for name, value in values.items())])
        for ref, values in variants
    ]
    names = [_UNSAFE.sub("_", label.replace("/", "-"))[:_LONGEST_NAME] for label in labels]
    # Some file systems ignore case.
    uses = Counter(name.lower() for name in names)
    return [
        name if uses[name.lower()] == 1 else f"{name}-{_digest(label)}"
        for name, label in zip(names, labels, strict=True)
    ]


def _digest(label: str) -> str:
    return hashlib.sha256(os.fsencode(label)).hexdigest()[:8]
