"""Times, sizes and rates share one way to write a number, and one rule for case."""

import pytest

from overlaptrace.support.units import both_readings, bytes_per_second, size_bytes, time_ns


@pytest.mark.parametrize(
    ("read", "expected", "texts"),
    [
        (time_ns, 2.5e6, ["2.5ms", " 2.5 MS ", "2500us", "2500µs", "2500μs", ".0025s", "25e5ns"]),
        (time_ns, 3000, ["3\ufffds", "3\ufffd\ufffds", "3\ufffdus", "3.\xa0us"]),
        (time_ns, 0, [0, 0.0, "0", "0s"]),
        (size_bytes, 1.1e9, ["1.1GB", "1.1gb", "1.1Gb", "1100 m", "1100000000B", 1.1e9]),
        (size_bytes, 512, [512, "512", ".5KiB", "0.5ki"]),
        (size_bytes, 1e18, [1e18, 10**18, "1e6TB"]),
        (bytes_per_second, 1e9, ["1GB/s", "1 GB", "1GBps", "1e9", "1e6KB/s", "1e6kB", ".001TB"]),
        (bytes_per_second, 1e9, ["8Gb/s", "8Gbps", "8Gbit", "8gbit/s", "8GBIT/S", "8e9bit/s"]),
        (bytes_per_second, 128, ["1Kibit/s", "1kib/s", "128B"]),
    ],
)
def test_spellings_of_one_value(read, expected, texts):
    assert [read(text) for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize("text", [20, "20", "-1ms", "ms", "1 2ms", "1min", "1e999s", "nan s"])
def test_what_is_no_time(text):
    with pytest.raises(ValueError, match="not a time with a unit"):
        time_ns(text)


@pytest.mark.parametrize("text", [-1, float("inf"), float("nan"), "", "1GB/s", "1iB", "1e99999"])
def test_what_is_no_size(text):
    assert size_bytes(text) is None


@pytest.mark.parametrize("text", ["400gb/s", "400GBPS", "400gB/s", "400G"])
def test_a_rate_that_may_be_bits_or_bytes_is_not_guessed(text):
    assert bytes_per_second(text) is None
    assert both_readings(text) == "Write 400Gb/s for bits, or 400GB/s for bytes."
