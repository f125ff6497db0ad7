"""The one place that decides whether device work is compute, communication or a copy,
and what kind of compute it is. The patterns are all in `kernel_rules.toml`.
"""

import re
import tomllib
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from overlaptrace.model.settings import Rule
from overlaptrace.model.trace import DURATION, IS_COMPUTE
from overlaptrace.parsers.collectives import collective_of
from overlaptrace.support.arrays import Ints
from overlaptrace.support.lookup import take
from overlaptrace.tables.rows.kernel_names import function_name, short_name

RULES_FILE = Path(__file__).with_name("kernel_rules.toml")

_CAST = re.compile(r"\([a-z ]+\)|\s")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|_")


class KernelClass(NamedTuple):
    kind: str
    collective: str | None = None
    role: str | None = None


class _BuiltInRule(Rule, frozen=True, kw_only=True):
    template: str = ""
    beside: str | None = None


class _Category(msgspec.Struct):
    name: str
    pattern: str


class _RulesFile(msgspec.Struct):
    rules: list[_BuiltInRule]
    categories: list[_Category]
    copies: dict[str, str]
    communication_words: str


_RULES = msgspec.convert(tomllib.loads(RULES_FILE.read_text(encoding="utf-8")), _RulesFile)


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
        for rule in _RULES.rules
        if re.search(rule.pattern, parsed.family) and re.search(rule.template, parsed.template)
    ]


@lru_cache(maxsize=8192)
def _company(name: str) -> frozenset[str]:
    """The rules' `beside` patterns that a kernel of this name satisfies."""
    patterns = {rule.beside for rule in _RULES.rules if rule.beside}
    return frozenset(each for each in patterns if re.search(each, _parse(name).family))


def classify_names(names: Sequence[str], user_rules: Sequence[Rule] = ()) -> list[KernelClass]:
    """Classifies the kernels of one process together, since some rules look at the others."""
    company = frozenset[str]().union(*map(_company, names))
    return [_classify(name, user_rules, company) for name in names]


def _classify(name: str, user_rules: Sequence[Rule], company: Collection[str]) -> KernelClass:
    parsed = _parse(name)
    matches = [rule for rule in user_rules if re.search(rule.pattern, parsed.function)]
    matches += [rule for rule in _matching_rules(name) if not rule.beside or rule.beside in company]
    if not matches or matches[0].kind != "comm":
        return KernelClass(matches[0].kind if matches else "compute")
    rule = matches[0]
    return KernelClass("comm", rule.collective or collective_of(parsed.family), rule.role)


@lru_cache(maxsize=8192)
def category_of(name: str) -> str:
    """What a compute kernel or op does: `gemm`, `attention`, `norm` and so on, or `other`."""
    words = _WORD_BREAK.sub(" ", _parse(name).function).lower()
    matches = (each for each in _RULES.categories if re.search(each.pattern, words))
    return next((each.name for each in matches), "other")


def categories_of(names: pl.Series) -> pl.Series:
    distinct = names.unique()
    found = pl.Series(list(map(category_of, distinct)), dtype=pl.String)
    return names.replace_strict(distinct, found, return_dtype=pl.String)


@lru_cache(maxsize=8192)
def _copy_marks(name: str) -> tuple[bool, ...]:
    patterns = _RULES.copies
    return tuple(bool(re.search(patterns[key], name)) for key in ("peer", "device", "push", "pull"))


def classify_work(work: pl.DataFrame, user_rules: Sequence[Rule]) -> pl.DataFrame:
    """Classifies work that is sorted by process, device, stream and start.

    Adds `kind`, `role`, `category`, the `named_collective`, and `between_devices` for a copy
    from one GPU's memory to the same or another's.
    """
    names = work["name"].unique()
    distinct = names.to_list()
    index = work["name"].cast(pl.Enum(names)).to_physical().to_numpy()
    peer, device, pushes, pulls = np.array(list(map(_copy_marks, distinct))).T[:, index]
    processes = work["process"].to_numpy()
    is_copy = (work["activity"] == "memcpy").to_numpy()
    ring_payload = np.zeros(work.height, bool)
    if pushes.any() or pulls.any():
        # A userbuffers ring moves its payload with a plain copy beside the kernel that signals it.
        devices, streams = work["device"].to_numpy(), work["stream"].to_numpy()
        same_stream = (devices[1:] == devices[:-1]) & (streams[1:] == streams[:-1])
        same_stream &= processes[1:] == processes[:-1]
        ring_payload[:-1] |= same_stream & pushes[1:]
        ring_payload[1:] |= same_stream & pulls[:-1]
    companies, company = _companies(distinct, index, processes)
    classes: list[tuple[str | None, ...]] = [
        (*_classify(name, user_rules, own), category_of(name))
        for own in companies
        for name in distinct
    ]
    to_peer = is_copy & (peer | (device & ring_payload))
    is_kernel = (work["activity"] == "kernel").to_numpy()
    index = np.where(is_kernel, company[processes] * len(names) + index, len(classes) + to_peer)
    classes += [("copy", None, None, None), ("comm", "send_recv", "transfer", None)]
    columns = dict.fromkeys(("kind", "named_collective", "role", "category"), pl.String)
    found = take(pl.DataFrame(classes, columns, orient="row"), index)
    return work.hstack([*found, pl.Series("between_devices", is_copy & (peer | device))])


def _companies(names: list[str], index: Ints, processes: Ints) -> tuple[list[frozenset[str]], Ints]:
    """The distinct sets of `beside` patterns that processes satisfy, and which each one has."""
    own = [frozenset[str]()] * (processes[-1] + 1)
    for number, name in enumerate(names):
        if patterns := _company(name):
            for process in np.unique(processes[index == number]):
                own[process] |= patterns
    distinct = list(dict.fromkeys(own))
    return distinct, np.array(list(map(distinct.index, own)))


def likely_communication(rows: pl.DataFrame) -> tuple[str, ...]:
    """The compute kernels that are likeliest to be communication which no rule knows.

    Communication tends to say so in its name, to use a side stream and to use few blocks.
    """
    kernels = rows.filter(IS_COMPUTE)
    if kernels.is_empty():
        return ()
    busiest = kernels["stream"].mode().sort()[0]
    totals = kernels.group_by("name").agg(
        time=DURATION.sum(), aside=(pl.col("stream") != busiest).all(), grid=pl.col("grid").max()
    )

    def likelihood(row: tuple[str, int, bool, int | None]) -> tuple[int, int, str]:
        name, time, aside, grid = row
        says_so = bool(re.search(_RULES.communication_words, short_name(name)))
        return 3 * says_so + 2 * aside + (grid is not None and grid <= 64), time, name

    ranked = sorted(totals.iter_rows(), key=likelihood, reverse=True)
    names = dict.fromkeys(function_name(row[0]).partition("<")[0] for row in ranked)
    return tuple(names)[:3]
