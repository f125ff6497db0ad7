"""What people type after --link."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.links.forms import parse_link
from overlaptrace.links.link import Rate
from overlaptrace.support.errors import InputError
from tests.links.samples import log


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, 50e9) for text in ("50GB/s", "400Gb/s", "400Gbps", "400Gbit/s", " 50 GB/s")),
        ("1GiB/s", 2**30),
        ("1.1GB/s", 1_100_000_000),
        ("8kb/s", 1000),
    ],
)
def test_rates(text, expected):
    assert parse_link(text) == Rate(expected)


@pytest.mark.parametrize(
    ("collective", "expected_ms"),
    [("all_reduce", 30), ("all_gather", 15), ("scatter", 15), ("broadcast", 20), ("send", 20)],
)
def test_a_rate_is_bus_bandwidth(collective, expected_ms):
    link = Rate(50e9)
    assert link.time_ns(collective, 1e9, range(3, 35, 8)) == pytest.approx(expected_ms * 1e6)
    assert link.time_ns(collective, 1e9, range(1)) == link.doubt(collective, 1e9, range(4)) == 0


@given(st.floats(1e3, 1e18))
def test_a_rates_name_reads_back(bytes_per_s):
    assert parse_link(Rate(bytes_per_s).name) == Rate(bytes_per_s)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("400Gb/s", "50GB/s"),
        ("H100", "h100"),
        ("A100 + IB200.0", "a100+ib200"),
        ("pcie+ib2.5", "pcie+ib2.5"),
    ],
)
def test_spellings_of_one_link_are_equal(text, name):
    assert parse_link(text).name == name
    assert len({parse_link(text), parse_link(name), parse_link("b200")}) == 2


def test_spellings_of_one_path_are_equal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("h100", "other"):
        (tmp_path / name).write_text(log())
    assert parse_link("./h100").name == "./h100"
    assert len({parse_link(text) for text in ("./h100", "~/h100", str(tmp_path / "h100"))}) == 1
    assert parse_link("h100") != parse_link("./h100") != parse_link("other")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("400gb/s", "400Gb/s for bits, or 400GB/s for bytes"),
        ("400G", "400Gb/s for bits, or 400GB/s for bytes"),
        ("50", "needs its unit"),
        ("999B/s", "at least 1kB/s"),
        ("h100+ib0", "above 0"),
        (".", "a folder"),
        ("x" * 300, "cannot be read"),
        *((text, "no file") for text in ("", "fast", "0GB/s", "h100+ib", "a\0b", "~nobody-/x")),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_text_that_is_no_link(text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        parse_link(text)
    assert str(caught.value).startswith(f"--link {text}: expected")
    assert all(form in str(caught.value) for form in ("2x", "50GB/s", "h100+ib400", "nccl-tests"))
