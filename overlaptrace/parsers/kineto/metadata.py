"""What a trace says about itself, before and after its events."""

import json
import re
from dataclasses import dataclass
from typing import Any

from overlaptrace.parsers.identity import Device, Group
from overlaptrace.parsers.sizes import natural

_KEYS = ("distributedInfo", "deviceProperties", "baseTimeNanoseconds", "host_name")
_JSON = json.JSONDecoder(strict=False)
_MOST_RANKS = 1 << 24


@dataclass(frozen=True)
class Metadata:
    rank: int | None
    world_size: int | None
    backend: str
    host: str | None
    base_ns: int
    devices: tuple[Device, ...]
    groups: tuple[Group, ...]
    group_count: int | None
    damaged: bool


def parse_metadata(header: bytes | None, tail: bytes | None) -> Metadata:
    """`header` is None for a bare list of events, and `tail` when the list was never closed."""
    after = (tail or b"").decode(errors="replace")
    if header is None:
        text = "{}" + after
    else:
        text = f'{header.decode(errors="replace")}"traceEvents": []{after if tail else "}"}'
    try:
        top, damaged = json.loads(text), False
    except (ValueError, RecursionError):
        top, damaged = _salvage(text), True
    info = _mapping(_mapping(top).get("distributedInfo"))
    world_size = _rank(info.get("world_size"))
    return Metadata(
        rank=_rank(info.get("rank")),
        world_size=world_size,
        backend=_text(info.get("backend")) or "",
        host=_text(_mapping(top).get("host_name")),
        base_ns=natural(_mapping(top).get("baseTimeNanoseconds")) or 0,
        devices=tuple(
            Device(index, _text(device.get("name")), natural(device.get("numSms")) or None)
            for device in map(_mapping, _list(_mapping(top).get("deviceProperties")))
            if (index := natural(device.get("id"))) is not None
        ),
        groups=tuple(
            process_group(
                name, each.get("pg_desc"), each.get("pg_size"), each.get("ranks"), world_size
            )
            for each in map(_mapping, _list(info.get("pg_config")))
            if (name := _text(str(each.get("pg_name", "")))) is not None
        ),
        group_count=natural(info.get("pg_count")),
        damaged=damaged,
    )


def process_group(
    name: str, description: Any, size: Any, ranks: Any, world_size: int | None
) -> Group:
    """A group from torch's fields. Its `ranks` are a list, or that list as text."""
    if isinstance(ranks, str):  # A long list is cut short with an ellipsis, and so has too few.
        ranks = re.findall(r"[0-9]+", ranks)
    members = tuple(rank for rank in map(_rank, _list(ranks)) if rank is not None)
    size = _rank(size) or len(members) or None
    if size is not None and size == world_size and len(members) != size:
        members = tuple(range(size))
    return Group(
        name=name,
        description=None if description == "undefined" else _text(description),
        size=size,
        ranks=members if len(members) == size else None,
    )


def _salvage(text: str) -> dict[str, Any]:
    """Each key on its own, so that damage to one costs no other."""
    found: dict[str, Any] = {}
    for key in _KEYS:
        if match := re.search(rf'"{key}"\s*:\s*', text):
            try:
                value, end = _JSON.raw_decode(text, match.end())
                # A number that nothing follows may have lost its last digits.
                found[key] = value if re.match(r"\s*[,}]", text[end : end + 64]) else None
            except (ValueError, RecursionError):
                found[key] = None
            if found[key] is None:
                scalars = r'"(rank|world_size|backend)"\s*:\s*"?([\w:]+)"?\s*[,}]'
                found[key] = dict(re.findall(scalars, text[match.end() : match.end() + 200]))
    return found


def _rank(value: Any) -> int | None:
    number = natural(value)
    return number if number is not None and number < _MOST_RANKS else None


def _text(value: Any) -> str | None:
    return value.encode(errors="replace").decode() if isinstance(value, str) and value else None


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
