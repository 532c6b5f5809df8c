import json
from datetime import UTC, date, datetime
from decimal import Decimal
from types import MappingProxyType
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_delay_provider import DelayError
from airflow_delay_provider.values import encode_data, parse_client_id, parse_key

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT.filter(lambda key: key[:2] != "__"), inner),
    max_leaves=8,
)
LOOP = []
LOOP.append(LOOP)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(JSON)
def test_any_json_comes_back_equal(value):
    assert json.loads(encode_data({"a": value})) == {"a": value}


@pytest.mark.parametrize(
    ("data", "stored"),
    [
        (None, {}),
        (0, {"value": 0}),
        ([1, None], {"value": [1, None]}),
        (MappingProxyType({"a": (1,)}), {"a": [1]}),
        ({"a": date(2031, 3, 4), "b": Decimal("1.10")}, {"a": "2031-03-04", "b": "1.10"}),
        (datetime(2031, 3, 4, tzinfo=UTC), {"value": "2031-03-04T00:00:00+00:00"}),
        (UUID(int=1), {"value": "00000000-0000-0000-0000-000000000001"}),
        (r'\u0000 {"__classname__":', {"value": r'\u0000 {"__classname__":'}),
    ],
)
def test_data_is_stored_as_a_json_object(data, stored):
    assert json.loads(encode_data(data)) == stored


@pytest.mark.parametrize(
    "value",
    [
        {1},
        b"x",
        object(),
        float("nan"),
        LOOP,
        "\ud800",
        "\0",
        "\\\0",
        {"__classname__": 1},
        {1: 1, "1": 2},
        "é" * 2**19,
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_other_data_is_refused_without_being_quoted(value):
    with pytest.raises(DelayError, match=r"^INVALID_DATA: ") as caught:
        encode_data({"a": value, "b": "payload"})
    assert "payload" not in str(caught.value)


@pytest.mark.parametrize(("given", "key"), [(" order/1\n", "order/1"), (17, "17"), ("", None), (None, None)])
def test_a_key_is_trimmed_text(given, key):
    assert parse_key(given) == key


@pytest.mark.parametrize("given", [7, "7", " 7 ", "+7", 7.0, "007"])
def test_a_client_id_is_read_as_people_write_it(given):
    assert parse_client_id(given) == 7


@pytest.mark.parametrize(
    ("parse", "given"),
    [
        *((parse_key, given) for given in ("k" * 256, "a\0", True, ["a"])),
        *((parse_client_id, given) for given in ("", "acme", True, 1.5, "1,000", 2**63)),
    ],
)
def test_a_bad_key_or_client_id_is_refused(parse, given):
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT: "):
        parse(given)
