"""The readers against text that nobody meant."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devtools.fuzz import SAMPLES, readings

PIECES = sorted({piece for sample in SAMPLES for piece in re.findall(r"\d+|[A-Za-z]+|.", sample)})
PIECE = st.sampled_from([*PIECES, "", "0", "0001", "9999", "24", "\u0663", "\u2013", "\ud800"]) | st.text(
    max_size=3
)


@st.composite
def damaged_samples(draw):
    pieces = re.findall(r"\d+|[A-Za-z]+|.", draw(st.sampled_from(SAMPLES)))
    for _ in range(draw(st.integers(1, 3))):
        pieces[draw(st.integers(0, len(pieces) - 1))] = draw(PIECE)
    return "".join(pieces)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.text() | damaged_samples())
def test_any_text_gives_a_value_or_a_coded_error(text):
    # It lets any other exception through.
    readings(text)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("piece", ["1", "1 ", "1,", "1d", "1:", "a", "(", "{", "[", " -", "date(1"])
def test_repetitive_text_does_not_hang_a_reader(piece):
    for size in (190, 2000, 100_000):
        assert readings(piece * (size // len(piece)) + "!") == {}


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("space", [" ", "\u00a0", "\n"])
def test_no_digits_are_joined_across_a_space(sample, space):
    whole = {name: value for name, value in readings(sample).items() if value is not None}
    assert whole
    # After a zero, a split may change nothing: 0 02:00:00 is 002:00:00.
    for gap in re.finditer(r"(?<=[1-9])(?=\d)", sample):
        split = readings(sample[: gap.start()] + space + sample[gap.start() :])
        assert [name for name in split if name in whole and split[name] == whole[name]] == [], gap
