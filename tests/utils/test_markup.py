from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.utils.markup import markdown, printable, unescape_markdown


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.text("a_\\*[<|`~ \n"))
def test_unescaping_undoes_markdown(text):
    assert unescape_markdown(markdown(text)) == printable(text)
