"""The `cuda_gpu_trace` CSV, as nsys writes it and as spreadsheets save it again."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import overlaptrace
from overlaptrace import InputError
from overlaptrace.model.settings import Limits, Settings
from tests.traces import codes

GEMM = '"void gemm<float, 4>(int, int)"'
ROWS = [("1234567", "100500", "7", GEMM), ("1294567", "100250", "20", "ncclDevKernel_AllReduce")]


def table(unit="ns", times=None, delimiter=",", title="", newline="\n"):
    header = [f"Start ({unit})", f"Duration ({unit})", "Device", "Strm", "Name"]
    times = times or [row[:2] for row in ROWS]
    rows = [[*pair, "A100 (0)", *row[2:]] for pair, row in zip(times, ROWS, strict=True)]
    return title + "".join(delimiter.join(cells) + newline for cells in [header, *rows])


def analyze(tmp_path, text, encoding="utf-8"):
    (tmp_path / "gpu.csv").write_bytes(text.encode(encoding))
    return overlaptrace.analyze(tmp_path / "gpu.csv", settings=Settings(cache=False))


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(delimiter=";", title="sep=;\nGPU trace;;\n\n", newline="\r\n") + ";;;;\r\n",
        table(delimiter="\t", newline="\r"),
        table("µs", [("1234,567", "100,5"), ("1294,567", "100,25")], ";"),
        table("us", [('"1,234.567"', "100.500"), ('"1,294.567"', "100.250")]),
        table("ms", [("1.234567", "0.100500"), ("1.294567", "0.100250")]),
        table("s", [("1.234567E-03", "1.00500e-4"), ("0.001294567", "0.00010025")]),
        table("ns", [("1.234.567", "100.500"), ("1.294.567", "100.250")], ";"),
        table("nsec", [("1 234 567", "100 500,00"), ("1\xa0294\xa0567", "100 250,00")], ";"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_same_figures(tmp_path, text, encoding):
    summary = analyze(tmp_path, text, encoding).summary
    assert (summary.comm_ns, summary.hidden_ns) == (100_250, 40_500)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table("us", [("1,234", "100"), ("1,294", "100")], ";"), "decimal mark or a thousands"),
        (table("ns", [("1.23457E+06", "100500"), ("1294567", "100250")]), "line 2.*scientific"),
        (table("ns", [("1234567", "100500"), ("soon", "100250")]), "line 3.*not a time"),
        (table("s", [("0.01", "0.00"), ("0.01", "0.00")]), "too coarse"),
        (table().replace(" (ns)", ""), "names no unit"),
        (table().replace(",Name", ",Kernel"), "no Name column"),
        (table().replace('"', ""), "line 2 does not have the header's"),
    ],
    ids=range(7),
)
def test_refusal_names_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"gpu.csv.*{cause}"):
        analyze(tmp_path, text)


@pytest.mark.parametrize(
    "last_line", ["1400000,10", "1400000,100,A100 (0),7,ncclKernel(in", "1400000,100,A100 (0),7,nc"]
)
def test_a_cut_last_line(tmp_path, last_line):
    analysis = analyze(tmp_path, table() + last_line)
    assert analysis.summary.comm_ns == 100_250
    assert "cut_off" in codes(analysis)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.integers(0, 170), st.integers(0, 9), st.text('019,.;"-eE\n\0x', max_size=25))
def test_a_mutated_file_gives_figures_or_a_refusal(tmp_path, at, removed, inserted):
    try:
        summary = analyze(tmp_path, table()[:at] + inserted + table()[at + removed :]).summary
    except InputError as error:
        assert "gpu.csv" in str(error)  # noqa: PT017 - a refusal is one of two right outcomes
    else:
        assert 0 <= summary.hidden_ns <= summary.comm_ns


@pytest.mark.parametrize("unit", ["?s", "\ufffds", "Âµs", "μsec", "microseconds"])
def test_a_lost_micro_sign_is_not_seconds(tmp_path, unit):
    text = table(unit, [("1234.567", "100.5"), ("1294.567", "100.25")])
    assert analyze(tmp_path, text).summary.comm_ns == 100_250


def test_spaces_around_cells_and_a_repeated_header(tmp_path):
    header, first, second = table(delimiter=" , ", newline=" \n").splitlines(keepends=True)
    assert analyze(tmp_path, header + first + header + second).summary.hidden_ns == 40_500


@pytest.mark.parametrize("name", ["x" * 5000, "," * 5000, '"' + "x\n" * 2500 + '"'], ids=range(3))
def test_a_row_past_the_limit(tmp_path, name):
    limited = Settings(cache=False, limits=Limits(max_event_bytes=1000))
    rows = "".join(f"{2_000_000 + 10 * n},5,A100 (0),7,{GEMM}\r" for n in range(200))
    (tmp_path / "gpu.csv").write_text(table() + rows)
    assert overlaptrace.analyze(tmp_path, settings=limited).summary.hidden_ns == 40_500
    (tmp_path / "gpu.csv").write_text(table() + f"1,1,A100 (0),7,{name}\n" + rows)
    with pytest.raises(InputError, match=r"gpu\.csv.*max_event_bytes"):
        overlaptrace.analyze(tmp_path, settings=limited)
