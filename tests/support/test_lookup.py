import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.support.lookup import as_text, compacted, encode, encode_as, look_up, take

IDS = st.lists(st.none() | st.integers(-2, 9) | st.just(2**62))


@given(IDS, IDS)
def test_each_key_gets_the_first_row_that_has_it(known, keys):
    table = pl.DataFrame({"id": known, "row": range(len(known))}, {"id": pl.Int64, "row": pl.Int64})
    found = look_up(table, pl.Series("id", keys, pl.Int64))["row"].to_list()
    assert found == [known.index(key) if key is not None and key in known else None for key in keys]


@given(st.lists(st.none() | st.text(max_size=20)), st.data())
def test_rows_are_taken_across_chunks(texts, data):
    whole = pl.DataFrame({"text": texts}, {"text": pl.String})
    frame = pl.concat([whole[:2], whole[2:]], rechunk=False)
    rows = data.draw(st.lists(st.integers(-1, len(texts) - 1)))
    taken = take(frame, np.array(rows, np.int64))
    assert taken["text"].to_list() == [None if row < 0 else texts[row] for row in rows]
    assert taken.schema == frame.schema


@given(st.lists(st.none() | st.text("abAé", max_size=2)))
def test_text_is_encoded_in_order(texts):
    column = pl.Series(texts, dtype=pl.String)
    values, codes = encode(column)
    assert values == [None, *sorted(set(texts) - {None})]
    assert [values[code] for code in codes] == texts
    names, codes = encode_as(column, str.lower)
    assert names == sorted(set(names))
    assert [names[code] for code in codes] == [(text or "").lower() for text in texts]


@given(st.lists(st.none() | st.sampled_from(["", "gemm", "a kernel with a long name"])))
def test_a_compacted_column_keeps_its_values(texts):
    whole = pl.Series("text", texts, pl.String)
    for dtype in (pl.String, pl.Categorical):
        column = compacted(pl.concat([whole[:2].cast(dtype), whole[2:].cast(dtype)], rechunk=False))
        assert (column.name, column.dtype, column.to_list()) == ("text", dtype, texts)
        assert as_text(column.to_frame()).equals(whole.to_frame())
        assert as_text(column.to_frame()).dtypes == [pl.String]
