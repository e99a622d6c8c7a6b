import pytest

from jaxpriv.data._cells import NumberReader


@pytest.mark.parametrize(
    "text", ["-1234.5", "-1234,5", "-1,234.5", "-1.234,5", "−1\xa0234,5", "-1'234.5", "-1.2345E3"]
)
def test_spellings_of_one_number(text):
    reader = NumberReader()
    assert reader.read(text) == -1234.5
    assert reader.ambiguous() is None


@pytest.mark.parametrize("text", ["", "nan", "1,2,3", "1.234.5", "about 3", "1_000"])
def test_what_is_no_number(text):
    assert NumberReader().read(text) is None
