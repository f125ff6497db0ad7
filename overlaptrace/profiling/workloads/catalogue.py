"""The workloads with their variants and settings, as `list` shows them."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from overlaptrace.model.results import SCHEMA_VERSION, Link
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.output.render.data import Record, to_csv
from overlaptrace.output.render.document import Block, Document, Heading, Table, Text
from overlaptrace.profiling.workloads.plan import choose_settings
from overlaptrace.profiling.workloads.workload import Workload, installed_workloads
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import rate


class Variant(Struct, frozen=True):
    name: str
    description: str


class Setting(Struct, frozen=True):
    name: str
    cpu: Any
    cuda: Any
    description: str


class Entry(Struct, frozen=True, kw_only=True):
    name: str
    summary: str
    baseline: str
    link: Link | None
    variants: list[Variant]
    settings: list[Setting]


class Catalogue(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    workloads: list[Entry]
    warnings: list[TraceWarning]


def catalogue(names: Sequence[str]) -> Catalogue:
    """The named workloads, or all installed ones, of which a broken one hides no other."""
    entries, warnings = [], []
    for name in names or installed_workloads():
        try:
            entries.append(_entry(Workload(name)))
        except InputError as error:
            if names:
                raise
            warnings.append(TraceWarning(Code.WORKLOAD_UNAVAILABLE, str(error)))
    return Catalogue(workloads=entries, warnings=warnings)


def _entry(workload: Workload) -> Entry:
    cpu, cuda = (choose_settings(workload, (), device) for device in ("cpu", "cuda"))
    return Entry(
        name=workload.name,
        summary=str(workload.summary),
        baseline=workload.baseline,
        link=None if workload.link_rate is None else Link(bytes_per_s=workload.link_rate),
        variants=[Variant(name, str(line)) for name, line in workload.variants.items()],
        settings=[
            Setting(name, cpu.get(name), cuda.get(name), workload.setting_help.get(name, ""))
            for name in cpu | cuda
        ],
    )


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def catalogue_document(found: Catalogue) -> Document:
    blocks: list[Block] = []
    for entry in found.workloads:
        link = f"Emulated link on a CPU: {rate(entry.link.bytes_per_s)}." if entry.link else ""
        variants = [
            [f"{each.name} (base)" if each.name == entry.baseline else each.name, each.description]
            for each in entry.variants
        ]
        settings = [
            [each.name, _shown(each.cpu), _shown(each.cuda), each.description]
            for each in entry.settings
        ]
        blocks += [Heading(entry.name), *(Text(line) for line in (entry.summary, link) if line)]
        blocks.append(Table(["Variant", "What it does"], variants, text_columns=2))
        if settings:
            blocks += [Text(""), Table(["Setting", "CPU", "CUDA", "Meaning"], settings, 4)]
    return blocks


def catalogue_csv(found: Catalogue) -> str:
    records: list[Record] = []
    for entry in found.workloads:
        items: list[Variant | Setting] = [*entry.variants, *entry.settings]
        for each in items:
            record = {"workload": entry.name, "kind": "variant", "name": each.name}
            if isinstance(each, Setting):
                record |= {"kind": "setting", "cpu": _shown(each.cpu), "cuda": _shown(each.cuda)}
            records.append(record | {"description": each.description})
    return to_csv(["workload", "kind", "name", "cpu", "cuda", "description"], records)
