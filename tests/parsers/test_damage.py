"""Each kind of damage, wherever it falls, however often, in any layout, across any boundary."""

import gzip
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import overlaptrace
from overlaptrace.model.settings import Limits, Settings
from overlaptrace.parsers import content as streams
from overlaptrace.parsers.chrome import repair, scanner, segments
from overlaptrace.parsers.chrome.file import scan_file
from overlaptrace.parsers.kineto import KinetoReader
from overlaptrace.parsers.kineto.columns import Columns, Detail
from overlaptrace.parsers.reader import ReadOptions
from tests.traces import ALL_REDUCE, GEMM, LAYOUTS, Builder, codes, message, simple

UNCACHED = Settings(cache=False)
ROUNDS = 40
NAME_DAMAGE = [
    b'a"b',
    b'{"lr": 1}(3): build',
    b'{"a": "b", "c": "d"}',
    b"def f(x):\n\treturn x\x01",
    b"op_\xff\xfe\xfd",
    rb"C:\users\me\gpt.py",
    b"ends with \\",
    rb"\ud800",
]
ARGUMENT_DAMAGE = [
    b'"Process Group Description": ',
    b'"blocks per SM": inf, "warps per SM": -nan',
    b'"x": NaN',
    b'"note": "say "hi""',
    b'"grid": [1, , 1]',
    b'"grid": "wide"',
    b'"In split size": [1, 2, ...',
    b'"bytes": 1e999',
    b'"nested": [{"a": inf}]',
    b'"nested": {"dur": inf}',
]


def long_trace():
    """Names and arguments hold the placeholders @ and "#": 0."""
    builder = Builder()
    for start in range(0, 200 * ROUNDS, 200):
        builder.event("python_function", "f@", start, start + 1, args={"#": 0})
        builder.kernel(f"{GEMM}@", start, start + 100, args={"#": 0})
        builder.kernel(f"{ALL_REDUCE}@", start + 60, start + 160, args={"#": 0})
    return builder


def put(text, placeholder, damage):
    """`damage` maps the number of a placeholder to what replaces it."""
    numbers = iter(range(len(text)))
    return re.sub(placeholder, lambda match: damage.get(next(numbers), match[0]), text)


def analyze(path, content):
    path.write_bytes(content)
    return overlaptrace.analyze(path, settings=UNCACHED)


def damage_of(kinds):
    return st.dictionaries(st.integers(0, 3 * ROUNDS - 1), st.sampled_from(kinds), max_size=20)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sampled_from(list(LAYOUTS)),
    damage_of(NAME_DAMAGE),
    damage_of(ARGUMENT_DAMAGE),
    st.integers(300, 9000),
)
def test_no_kernel_is_lost(tmp_path, monkeypatch, layout, names, arguments, chunk_bytes):
    monkeypatch.setattr(scanner, "CHUNK_BYTES", chunk_bytes)
    text = put(put(long_trace().text(layout).encode(), b"@", names), rb'"#": ?0', arguments)
    analysis = analyze(tmp_path / "t.json", text)
    (rank,) = analysis.ranks
    assert (rank.comm_ns, rank.hidden_ns) == (ROUNDS * 100_000, ROUNDS * 40_000)
    assert rank.compute_ns == ROUNDS * 100_000
    assert codes(analysis) <= {"repaired_events"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("damage", NAME_DAMAGE[:-1])
def test_every_event_damaged_and_counted(tmp_path, layout, damage):
    analysis = analyze(
        tmp_path / "t.json", long_trace().text(layout).encode().replace(b"@", damage)
    )
    assert analysis.summary.hidden_ns == ROUNDS * 40_000
    assert f"repaired {3 * ROUNDS} " in analysis.warnings[0].message


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_damaged_event_leaves_the_fast_path(tmp_path, monkeypatch, layout):
    slow = []
    monkeypatch.setattr(scanner, "read_event", lambda *a: slow.append(a) or repair.read_event(*a))
    analyze(tmp_path / "t.json", put(long_trace().text(layout).encode(), b"@", {61: b'a"b'}))
    assert len(slow) == 2  # The last event of a file has no boundary after it.


@pytest.mark.slow
@given(st.sampled_from(list(LAYOUTS)), damage_of(NAME_DAMAGE), st.integers(150, 5000))
def test_segments_read_apart_give_the_same_columns(tmp_path, monkeypatch, layout, names, size):
    builder = long_trace()
    for event in builder.events[::7]:  # Sound JSON that looks like a boundary between events.
        event["args"]["nested"] = [{"name": "a"}, {"name": "b", "cat": "kernel", "ts": 5, "dur": 5}]
    path = tmp_path / "t.json"
    path.write_bytes(put(builder.text(layout).encode(), b"@", names))
    monkeypatch.setattr(segments, "SEGMENT_BYTES", size)

    def read(segment_map):
        options = ReadOptions(shown=path, limits=Limits(), segment_map=segment_map)
        file = scan_file(path, options, lambda header: Columns(Detail()))
        kernels = file.collected.tables["kernel"]
        return kernels.columns, list(kernels.names), file.repaired, file.tail

    def while_unpacking(function, items):  # Each is read before the next has been written.
        return list(map(function, items))

    whole = read(None)
    assert read(while_unpacking) == whole
    path.write_bytes(gzip.compress(path.read_bytes(), 1))
    monkeypatch.setattr(streams, "BLOCK_BYTES", 100)
    assert read(while_unpacking) == whole


@pytest.mark.slow
@given(st.sampled_from(list(LAYOUTS)), st.floats(0.1, 1, exclude_max=True), st.booleans())
def test_a_cut_keeps_whole_events_and_is_reported(tmp_path, layout, share, compressed):
    text = long_trace().text(layout).encode()
    content = gzip.compress(text, 0) if compressed else text
    analysis = analyze(tmp_path / "t.json", content[: int(share * len(content))])
    assert "cut_off" in codes(analysis)
    assert analysis.summary.comm_ns % 100_000 == 0
    assert abs(analysis.summary.comm_ns / 100_000 - share * ROUNDS) < 2


@pytest.mark.parametrize("damage", [b'"grid": "wide"', b'"device": [0]', b'"rank": "\xff"'])
def test_a_damaged_argument_counts_once_and_only_in_device_work(tmp_path, damage):
    builder = Builder().kernel(GEMM, 0, 9, launch=0, args={"#": 0}, stream=5)
    builder.kernel(ALL_REDUCE, 5, 9).event("cuda_runtime", "cudaFree", 1, 2, args={"#": 0})
    builder.kernel(GEMM, 9, 12)
    analysis = analyze(tmp_path / "t.json", builder.text().encode().replace(b'"#": 0', damage))
    assert (analysis.summary.compute_ns, analysis.summary.hidden_ns) == (12_000, 4000)
    assert "repaired 1 malformed event." in analysis.warnings[0].message


def test_segments_keep_each_rows_name_message_and_rank(tmp_path, monkeypatch):
    builder = Builder()
    for n in range(30):
        arguments = message("allreduce", 4 * n + 4) if n % 3 else {}
        builder.kernel(f"k{n % 7}", n, n + 1, args=arguments | {"rank": n % 2})
    path = builder.write(tmp_path / "t.json")
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1000)
    options = ReadOptions(shown=path, limits=Limits(), segment_map=lambda *a: list(map(*a)))
    assert [
        own.work.select("name", "bytes").rows() for own in KinetoReader().read(path, options)
    ] == [
        [(f"k{n % 7}", 4 * n + 4 if n % 3 else None) for n in range(rank, 30, 2)] for rank in (0, 1)
    ]


def test_a_hole_of_zeros_is_reported_as_lost_events(tmp_path):
    text = long_trace().text().encode()
    analysis = analyze(tmp_path / "t.json", text[:5000] + bytes(4096) + text[9096:])
    assert "dropped_events" in codes(analysis)
    assert 0 < analysis.summary.comm_ns < ROUNDS * 100_000


def test_a_corrupt_gzip_stream_is_reported(tmp_path):
    packed = bytearray(gzip.compress(long_trace().text().encode()))
    packed[-6] ^= 0xFF
    try:
        assert "cut_off" in codes(analyze(tmp_path / "t.json.gz", bytes(packed)))
    except overlaptrace.InputError as error:
        assert "gzip" in str(error)  # noqa: PT017 - either outcome names the damage


def test_joined_gzip_members_are_one_file(tmp_path):
    text = simple().text().encode()
    analysis = analyze(tmp_path / "t.gz", gzip.compress(text[:500]) + gzip.compress(text[500:]))
    assert (analysis.summary.hidden_ns, analysis.warnings) == (40_000, [])


def test_two_traces_in_one_file_are_refused(tmp_path):
    with pytest.raises(overlaptrace.InputError, match="joined"):
        analyze(tmp_path / "t.json", 2 * simple().text().encode())


edits = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 40),
        st.binary(max_size=4)
        | st.sampled_from([b'"', b"{", b"}", b"]", b"[", b",", b"9" * 25, b"-", b"null"]),
    ),
    min_size=1,
    max_size=5,
)


@pytest.fixture
def explained():
    return set()


@pytest.mark.slow
@settings(max_examples=400)
@given(st.sampled_from(list(LAYOUTS)), edits)
def test_any_mutation_gives_figures_or_a_refusal(tmp_path, explained, layout, changes):
    builder = simple().range("comm:all_to_all bytes=8 seq=1", -6, -4).wait(7, on=20)
    text = builder.text(layout).encode()
    for place, removed, inserted in changes:
        at = int(place * len(text))
        text = text[:at] + inserted + text[at + removed :]
    try:
        analysis = analyze(tmp_path / "t.json", text)
    except overlaptrace.InputError as error:
        assert "t.json" in str(error)  # noqa: PT017 - a refusal is one of two right outcomes
        return
    # `explain` takes ten times as long as reading, so it gets each outcome of the reader once.
    outcome = (*sorted(codes(analysis)), analysis.summary.comm_ns, analysis.summary.compute_ns)
    outcome += (analysis.summary.steps, analysis.ranks[0].steps[0].duration_ns)
    if outcome not in explained:
        explained.add(outcome)
        overlaptrace.explain(tmp_path / "t.json", settings=UNCACHED)
    try:
        json.loads(text.decode(errors="replace"))
    except ValueError:
        assert analysis.warnings


@pytest.mark.parametrize(
    ("filler", "limits", "setting"),
    [
        (b'"' + b"x" * 300_000 + b'"', Limits(max_event_bytes=100_000), "max_event_bytes"),
        (b'"' + b"x" * 3000 + b'"', Limits(max_event_bytes=2000), "max_event_bytes"),
        (b"[" * 100_000 + b"]" * 100_000, Limits(), "max_nesting"),
        (b"[" * 30 + b"]" * 30, Limits(max_nesting=20), "max_nesting"),
        (b'"' + b"x" * 3_000_000 + b'"', Limits(max_trace_bytes=1_000_000), "max_trace_bytes"),
    ],
    ids=range(5),
)
def test_limits(tmp_path, filler, limits, setting):
    path = tmp_path / "t.json.gz"
    text = put(long_trace().text().encode(), rb'"#": 0', {50: b'"#": ' + filler})
    path.write_bytes(gzip.compress(text, 1))
    with pytest.raises(overlaptrace.InputError, match=f"t.json.gz.*{setting}"):
        overlaptrace.analyze(path, settings=Settings(limits=limits))
    raised = Settings(limits=Limits(max_nesting=200_000))
    assert overlaptrace.analyze(path, settings=raised).summary.hidden_ns == ROUNDS * 40_000


@pytest.mark.parametrize(("sound", "damaged"), [("},\n  {", "}\n  {"), ("},\n  {", "},,\n  {")])
def test_a_wrong_comma_between_events_is_counted(tmp_path, sound, damaged):
    analysis = analyze(tmp_path / "t.json", simple().text().replace(sound, damaged).encode())
    assert (analysis.summary.hidden_ns, codes(analysis)) == (40_000, {"repaired_events"})
