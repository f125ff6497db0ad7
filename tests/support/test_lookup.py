import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.support.lookup import look_up

IDS = st.lists(st.none() | st.integers(-2, 9) | st.just(2**62))


@given(IDS, IDS)
def test_each_key_gets_the_first_row_that_has_it(known, keys):
    table = pl.DataFrame({"id": known, "row": range(len(known))}, {"id": pl.Int64, "row": pl.Int64})
    found = look_up(table, pl.Series("id", keys, pl.Int64))["row"].to_list()
    assert found == [known.index(key) if key is not None and key in known else None for key in keys]
