"""The one place that decides whether device work is compute, communication or a copy."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import polars as pl

from overlaptrace.model.settings import Rule
from overlaptrace.parsers.collectives import collective_of
from overlaptrace.tables.kernel_names import function_name

RULES_FILE = Path(__file__).with_name("kernel_rules.toml")

_PEER_COPY = r"(?i)PtoP|Peer.?to.?Peer"
_DEVICE_COPY = r"(?i)DtoD|Device.?to.?Device"
_CAST = re.compile(r"\([a-z ]+\)|\s")


class KernelClass(NamedTuple):
    kind: str
    collective: str | None = None
    role: str | None = None


class _BuiltInRule(Rule, frozen=True, kw_only=True):
    template: str = ""
    beside: str | None = None


@cache
def _built_in_rules() -> list[_BuiltInRule]:
    table = tomllib.loads(RULES_FILE.read_text(encoding="utf-8"))
    return msgspec.convert(table["rules"], list[_BuiltInRule])


class _Name(NamedTuple):
    function: str
    family: str
    template: str


@lru_cache(maxsize=8192)
def _parse(name: str) -> _Name:
    function = function_name(name)
    base, bracket, arguments = function.replace("<unnamed>", "unnamed").partition("<")
    # Whatever precedes the last space is a return type, or part of "(anonymous namespace)".
    family = base.replace("(anonymous namespace)", "unnamed").strip().rpartition(" ")[2]
    family = family.lower().replace("_", "").removesuffix(".kd")
    return _Name(function, family, _CAST.sub("", bracket + arguments))


@lru_cache(maxsize=8192)
def _matching_rules(name: str) -> list[_BuiltInRule]:
    parsed = _parse(name)
    return [
        rule
        for rule in _built_in_rules()
        if re.search(rule.pattern, parsed.family) and re.search(rule.template, parsed.template)
    ]


def classify_names(names: Sequence[str], user_rules: Sequence[Rule] = ()) -> list[KernelClass]:
    """Classifies the kernels of one trace together, since some rules look at the others."""

    @cache
    def present(pattern: str) -> bool:
        return any(re.search(pattern, _parse(name).family) for name in names)

    def classify(name: str) -> KernelClass:
        parsed = _parse(name)
        matches = [rule for rule in user_rules if re.search(rule.pattern, parsed.function)]
        matches += [
            rule for rule in _matching_rules(name) if not rule.beside or present(rule.beside)
        ]
        if not matches or matches[0].kind != "comm":
            return KernelClass(matches[0].kind if matches else "compute")
        rule = matches[0]
        return KernelClass("comm", rule.collective or collective_of(parsed.family), rule.role)

    return [classify(name) for name in names]


def classify_work(work: pl.DataFrame, user_rules: Sequence[Rule]) -> pl.DataFrame:
    """Adds `kind`, `role` and `named_collective` to work sorted by device, stream and start."""
    names = work["name"].unique()
    classes = pl.DataFrame(
        classify_names(names.to_list(), user_rules),
        dict.fromkeys(("kind", "named_collective", "role"), pl.String),
        orient="row",
    ).with_columns(
        name=names,
        peer_copy=names.str.contains(_PEER_COPY),
        device_copy=names.str.contains(_DEVICE_COPY),
        pushes=names.str.contains(r"kuserbuffers_pushsend\b"),
        pulls=names.str.contains(r"kuserbuffers_pullrecv\b"),
    )
    rows = work.hstack(
        work.select("name").join(classes, on="name", maintain_order="left").drop("name")
    )

    def neighbour(flag: str, step: int) -> pl.Expr:
        same_stream = [pl.col(key) == pl.col(key).shift(step) for key in ("device", "stream")]
        return pl.all_horizontal(pl.col(flag).shift(step), *same_stream).fill_null(False)

    # A userbuffers ring moves its payload with a plain copy beside the kernel that signals it.
    ring_payload = pl.col("device_copy") & (neighbour("pushes", -1) | neighbour("pulls", 1))
    is_kernel = pl.col("activity") == "kernel"
    to_peer = (pl.col("activity") == "memcpy") & (pl.col("peer_copy") | ring_payload)

    def by_category(column: str, peer_copy: str, local_copy: str | None) -> pl.Expr:
        of_copy = pl.when(to_peer).then(pl.lit(peer_copy)).otherwise(pl.lit(local_copy, pl.String))
        return pl.when(is_kernel).then(column).otherwise(of_copy).alias(column)

    return rows.with_columns(
        by_category("kind", "comm", "copy"),
        by_category("role", "transfer", None),
        by_category("named_collective", "send_recv", None),
    ).drop("peer_copy", "device_copy", "pushes", "pulls")
