import json

import pytest
from fastapi import HTTPException

from airflow_delay_provider.values import MAX_DATA_BYTES
from airflow_delay_provider.web.json_limits import check_unparsed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("[" * 101 + "]" * 101, "100 levels"),
        ("9" * 1001, "1,000 digits"),
        ("[" + "0," * MAX_DATA_BYTES + "0]", "too many values"),
        ("[" + "[]," * (MAX_DATA_BYTES // 2) + "0]", "too many values"),
    ],
    ids=["deep", "digits", "numbers", "lists"],
)
def test_excess_counts_outside_strings_and_only_there(text, refusal, encoding):
    # The escapes in the first item must not make the rest look like the inside of a string.
    escapes = json.dumps('"\\')
    with pytest.raises(HTTPException, match=refusal):
        check_unparsed(f"[{escapes}, {text}]".encode(encoding))
    check_unparsed(f'[{escapes}, "{text}"]'.encode(encoding))
