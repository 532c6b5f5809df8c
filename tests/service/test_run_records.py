"""Receipts store the records of a list's runs, so a later release must make the very same ones."""

from datetime import UTC, datetime

import pytest

from airflow_delay_provider import Debounce, DelayedRun, Throttle, Window
from airflow_delay_provider.service.run_arguments import ListReader
from airflow_delay_provider.service.run_records import record_of

AT = {"at": "2031-03-04"}


@pytest.mark.parametrize(
    ("arguments", "stored"),
    [
        # Release 0.3.0 made these.
        (AT, "e29081f7dd47d700b93a8aedd4ad"),
        (AT | {"lookback": "1d"}, "e29081f7dd47d700b93a8aedd4ad"),
        (AT | {"throttle": Throttle("mail", 5, "1m")}, "e29081f7dd47d700c18e4b187404"),
        (AT | {"expires_after": "1h"}, "e29081f7dd47d700289d5a6637de"),
        (AT | {"debounce": Debounce(max_wait="1h", collect=True)}, "a98db509044b39559a9f817e9029"),
        (AT | {"time_of_day": "09:00"}, "e29081f7dd47d700a12055328db5"),
        # A list could take these from 0.4.0 on.
        ({"duration": "1h"}, "e29081f7dd47d700b890c415d87b"),
        ({"window": Window(days="mon-fri"), "jitter": "5m"}, "e29081f7dd47d7000e879118bc9d"),
    ],
)
def test_the_record_of_a_run_never_changes(arguments, stored):
    run = DelayedRun(dag_id="target", key="k", **arguments)
    request, rule = ListReader(UTC, "replace").read(run, datetime(2031, 2, 28, 15, tzinfo=UTC))
    assert record_of(request, rule, run).hex() == stored
