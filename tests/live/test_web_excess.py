"""No request takes the API server down, however much it holds."""

import re
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from airflow_delay_provider.values import MAX_DATA_BYTES, MAX_DATA_DEPTH
from airflow_delay_provider.web.guards import MAX_BODY_BYTES
from tests.live.web import problem

JSON = {"Content-Type": "application/json"}
MAX_GROWTH = 200_000_000
INVALID, TOO_LARGE = (422, "INVALID_ARGUMENT"), (413, "BODY_TOO_LARGE")
ROOM = MAX_BODY_BYTES - 100


def many(item, size=ROOM):
    return f"[{','.join([item] * (size // (len(item) + 1)))}]"


def unknown_fields(size):
    return "{" + ",".join(f'"{number:06}":0' for number in range(size // 11)) + "}"


# Each value, with the refusal that it gets as ``ids`` and what that says.
WRONG = {
    "nulls": (many("null"), TOO_LARGE, "at most 1,000"),
    "empty lists": (many("[]"), TOO_LARGE, "at most 1,000"),
    "empty mappings": (many("{}"), TOO_LARGE, "at most 1,000"),
    "short texts": (many('"ab"'), TOO_LARGE, "at most 1,000"),
    "nested lists": (many("[" * 60 + "]" * 60), TOO_LARGE, "at most 1,000"),
    "as many nulls as are parsed": (many("null", 5 * MAX_DATA_BYTES // 2), INVALID, "over 1,000 values"),
    "as many lists as are parsed": (many("[" * 60 + "]" * 60, MAX_DATA_BYTES), INVALID, "over 1,000 values"),
    "unknown fields": (unknown_fields(3_800_000), INVALID, "over 1,000 values"),
    "deep nesting": ("[" * (ROOM // 2) + "]" * (ROOM // 2), INVALID, "limit of 100 levels"),
    "a huge number": ("9" * ROOM, INVALID, "over 1,000 digits"),
    "many long numbers": (many("9" * 1000), INVALID, "over 1,000 values"),
    "a long text": (f'"{"a" * ROOM}"', INVALID, "over 10,000 characters"),
}


pytestmark = pytest.mark.shared_airflow("api_only")


@pytest.fixture(scope="module")
def routes(airflow):
    """The method and the path of each route."""
    document = airflow.api.get("/delays/api/v1/openapi.json").json()
    found = [
        (method, "/delays" + re.sub(r"{\w+}", "1", path))
        for path, methods in document["paths"].items()
        for method in methods
    ]
    assert ("post", "/delays/api/v1/delays/cancel") in found
    return found


@pytest.fixture(scope="module")
def send(airflow, routes):
    """Return a function that sends a request, and fails if the server then outgrows its idle size."""
    family = airflow.children["api-server"].family()

    def size():
        return sum(process.memory_info().rss for process in family if psutil.pid_exists(process.pid))

    idle = size()

    def request(method, path, headers=JSON, **options):
        answer = pool.submit(airflow.api.request, method, path, headers=headers, **options)
        peak = size()
        while wait([answer], timeout=0.005).not_done:
            peak = max(peak, size())
        assert peak - idle < MAX_GROWTH, path
        return answer.result()

    with ThreadPoolExecutor(1) as pool:
        yield request


@pytest.mark.parametrize("shape", WRONG)
def test_every_route_refuses_a_body_of_wrong_items(routes, send, shape):
    value, refusal, limit = WRONG[shape]
    body = value if shape == "unknown fields" else f'{{"ids":{value}}}'
    for method, path in routes:
        if method != "get":
            response = send(method, path, content=body)
            assert problem(response) == refusal, path
            assert limit in response.json()["detail"], path


@pytest.mark.parametrize("shape", [shape for shape in WRONG if shape != "as many lists as are parsed"])
def test_the_same_items_are_refused_inside_data(send, shape):
    value, *_ = WRONG[shape]
    response = send("post", "/delays/api/v1/delays/signal", content=f'{{"key":"k","data":{value}}}')
    assert problem(response) in (INVALID, TOO_LARGE, (422, "INVALID_DATA"))
    assert re.search("1 MiB|limit of|digits", response.json()["detail"])


@pytest.mark.parametrize(
    "last", ["NaN", "9" * 30, '"\\u0000"', "[" * 70 + "]" * 70], ids=lambda last: last[:8]
)
def test_the_densest_data_is_refused_for_its_last_item(send, last):
    dense = many("[" * 60 + "]" * 60, MAX_DATA_BYTES - 200)
    response = send("post", "/delays/api/v1/delays/signal", content=f'{{"key":"k","data":[{dense},{last}]}}')
    assert problem(response) == (422, "INVALID_DATA")


def test_every_route_refuses_a_query_or_headers_of_too_much(routes, send):
    names = {f"{number:x}": "" for number in range(8000)}
    for method, path in routes:
        for options, limit in [
            ({"params": names}, "the query has over 1,000 values"),
            ({"params": {"ids": [""] * 1001}}, "the query has over 1,000 values"),
            ({"params": {"key": "k" * 10_001}}, "over 10,000 characters"),
            ({"headers": dict(list(names.items())[:1001])}, "headers has over 1,000 values"),
        ]:
            response = send(method, path, **options)
            assert problem(response) == INVALID, path
            assert limit in response.json()["detail"], path


def test_a_body_in_utf_16_has_the_same_limits(send):
    # One of the two bytes of this letter is that of a quotation mark.
    body = f'{{"key":"\u0122","ids":{many("[]", ROOM // 2)}}}'.encode("utf-16")
    assert problem(send("post", "/delays/api/v1/delays/cancel", content=body)) == TOO_LARGE


@pytest.mark.parametrize(
    "body", ['{"\\ud800":1}', '{"key":"\\ud800"}', '{"ids":[1e999]}', "]" * 999 + "[" * 2000]
)
def test_an_odd_body_gets_a_code(send, body):
    assert problem(send("post", "/delays/api/v1/delays/cancel", content=body)) == INVALID


@pytest.mark.parametrize(
    "item",
    ["0", "[]", '""', '"[[{,\\\\\\""', '"\\\\"', "[" * (MAX_DATA_DEPTH - 2) + "]" * (MAX_DATA_DEPTH - 2)],
    ids=lambda item: item[:10],
)
def test_data_holds_its_full_mebibyte_of_any_item(send, item):
    data = f'{{"a":{many(item, MAX_DATA_BYTES - 7)}}}'
    response = send("post", "/delays/api/v1/delays/signal", content=f'{{"key":"k","data":{data}}}')
    assert response.status_code == 200, response.text


def test_the_most_ids_are_taken_in_a_body_and_in_a_query(send):
    ids = list(range(10**6, 10**6 + 500))
    assert send("post", "/delays/api/v1/delays/cancel", json={"ids": ids}).json()["count"] == 0
    assert send("get", "/delays/api/v1/delays", params={"ids": ids}).json()["delays"] == []
