import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.analysis.episodes import spreadsheet_text


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(1)", " =1", "\t=1", "\r=1", "\uff1d1", "\ufeff=1"])
def test_a_formula_gets_an_apostrophe(text):
    assert spreadsheet_text(text).startswith("'")


@pytest.mark.parametrize("text", ["gpt-5.5", "a=b", '模型, "new"', "a;b", ""])
def test_other_text_is_kept(text):
    assert spreadsheet_text(text) == text


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.text('=+-@;,"\t\r\n a\ud800', max_size=8), min_size=1, max_size=3))
def test_no_cell_is_a_formula_whichever_the_separator(texts):
    line = io.StringIO()
    csv.writer(line).writerow(["key", *map(spreadsheet_text, texts)])
    for separator in ",;\t":
        (cells,) = csv.reader(io.StringIO(line.getvalue().encode().decode()), delimiter=separator)
        assert not any(re.match(r"\s*[=+\-@]", cell) for cell in cells)
