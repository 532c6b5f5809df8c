import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from types import MappingProxyType
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from airflow.sdk.execution_time.comms import SetXCom, _RequestFrame
from airflow.sdk.serde import serialize
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from airflow_delay_provider import DelayError
from airflow_delay_provider.values import (
    MAX_DATA_DEPTH,
    check_stored,
    encode_data,
    parse_client_id,
    parse_key,
    parse_key_prefix,
    parse_shared_key,
)

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT.filter(lambda key: key[:2] != "__"), inner),
    max_leaves=8,
)
LOOP = []
LOOP.append(LOOP)
Color = Enum("Color", {"RED": "red"})
Level = IntEnum("Level", {"HIGH": 3})


@dataclass
class Order:
    id: object
    due: object = None


class Customer(BaseModel):
    since: date
    score: object


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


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
        (Order(1, date(2031, 3, 4)), {"id": 1, "due": "2031-03-04"}),
        ([Order(np.int8(1), pd.NaT)], {"value": [{"id": 1, "due": None}]}),
        (Customer(since="2031-03-04", score=np.int64(2)), {"since": "2031-03-04", "score": 2}),
        ({"a": {10, 9}, "b": frozenset(["y", "x", 1])}, {"a": [9, 10], "b": [1, "x", "y"]}),
        ({Color.RED: Level.HIGH, Level.HIGH: Color.RED}, {"red": 3, "3": "red"}),
        ([timedelta(minutes=90), timedelta(days=400, hours=2)], {"value": ["PT1H30M", "P400DT2H"]}),
        ([pd.Timedelta("26h"), np.timedelta64(10**9, "ns")], {"value": ["P1DT2H", "PT1S"]}),
        ([np.int64(1), np.float32(0.1), np.True_, np.str_("a")], {"value": [1, 0.1, True, "a"]}),
        (np.array([[1, 2]]), {"value": [[1, 2]]}),
        (np.datetime64("2031-03-04T09", "ns"), {"value": "2031-03-04T09:00:00.000000000"}),
        ([pd.NaT, pd.NA, np.datetime64("NaT"), np.timedelta64("NaT")], {"value": [None] * 4}),
        ({date(2031, 3, 4): 1, UUID(int=0): 2}, {"2031-03-04": 1, str(UUID(int=0)): 2}),
        ({2**64: 1, None: 2, True: 3, 1.5: 4}, {str(2**64): 1, "null": 2, "true": 3, "1.5": 4}),
        (UUID(int=1), {"value": "00000000-0000-0000-0000-000000000001"}),
        (r'\u0000 {"__classname__":', {"value": r'\u0000 {"__classname__":'}),
    ],
)
def test_data_is_stored_as_a_json_object(data, stored):
    assert json.loads(encode_data(data)) == stored


@pytest.mark.parametrize(
    "value",
    [
        iter([1]),
        np.timedelta64(1, "M"),
        np.complex64(1),
        np.float32("nan"),
        {(1, 2): 1},
        {date(2031, 3, 4): 1, "2031-03-04": 2},
        Order,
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


@pytest.mark.parametrize(
    ("given", "key"),
    [
        (" order/1\n", "order/1"),
        (17, "17"),
        (np.int64(17), "17"),
        ("+34600", "+34600"),
        ("", None),
        (None, None),
    ],
)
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


def send_as_xcom(value):
    message = SetXCom(key="k", value=serialize(value), dag_id="d", run_id="r", task_id="t")
    return _RequestFrame(id=1, body=json.loads(message.model_dump_json())).as_bytes()


@pytest.mark.parametrize("data", [{"a": -(2**63)}, {"a": 2**64 - 1}, nested(MAX_DATA_DEPTH)])
def test_data_at_the_limits_is_stored_and_airflow_carries_it(data):
    text = encode_data(data)
    check_stored(text)
    assert json.loads(text) == data
    assert send_as_xcom({"in": {"three": {"more": data}}})


@pytest.mark.parametrize("number", [-(2**63) - 1, 2**64])
def test_the_limit_on_integers_is_airflows(number):
    with pytest.raises(OverflowError):
        send_as_xcom(number)


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        *(({"a": [number]}, r"-2\*\*63 to 2\*\*64 - 1") for number in (-(2**63) - 1, 2**64)),
        *((nested(levels), "64 levels") for levels in (MAX_DATA_DEPTH + 1, 300)),
    ],
)
def test_data_beyond_a_limit_is_refused_when_given_and_when_stored(data, limit):
    with pytest.raises(DelayError, match=f"^INVALID_DATA: .*{limit}"):
        encode_data(data)
    with pytest.raises(DelayError, match=f"^INVALID_DATA: .*{limit}"):
        check_stored(json.dumps(data))


@pytest.mark.parametrize("text", ["", "[]", "null", '{"a":', "[" * 10**5], ids=lambda text: text[:6])
def test_stored_text_that_is_no_json_object_is_refused(text):
    with pytest.raises(DelayError, match=r"^INVALID_DATA: "):
        check_stored(text)


@pytest.mark.parametrize("key", ["order/1", "NoneSuch/1", "discount/none", "0"])
def test_a_shared_key_names_something(key):
    assert parse_shared_key(f" {key} ") == key


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        *((key, "key is empty") for key in (None, "", " ")),
        *((key, "has None") for key in ("None", "order/None", "None/7", "order-None", "a_None_b")),
    ],
)
def test_a_shared_key_that_lost_its_value_is_refused(key, cause):
    with pytest.raises(DelayError, match=f"^INVALID_ARGUMENT: .*{cause}"):
        parse_shared_key(key)


@pytest.mark.parametrize("parse", [parse_key, parse_shared_key, parse_key_prefix])
def test_an_accent_is_the_same_however_it_was_typed(parse):
    assert parse("cafe\u0301/1") == parse("caf\u00e9/1") == "caf\u00e9/1"
    assert parse("e\u0301" * 255) == "\u00e9" * 255
    with pytest.raises(DelayError, match="256 characters"):
        parse("e\u0301" * 256)


@pytest.mark.parametrize(
    ("given", "prefix"), [("acme ", "acme "), (" acme", "acme"), (17, "17"), (" ", None), (None, None)]
)
def test_a_prefix_keeps_the_space_at_its_end(given, prefix):
    assert parse_key_prefix(given) == prefix
