"""``update_each`` gives every row its own values, in few statements."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import transactional
from tests.support import arm_many, ids, on_each_kind


@transactional
def update_each(tx, changes):
    return tx.update_each(changes)


@on_each_kind
def test_each_row_gets_its_own_values_and_no_other_row_changes(ledger):
    arm_many(ledger, 451)
    *rows, spared = queries.search(ledger, Filter())
    texts = [None, "", "007", "it's 100%s \\", "Größe 🙂 "]
    changes = [
        (
            row,
            {
                "scheduled_at": row.scheduled_at + timedelta(microseconds=number),
                "review_at": row.created_at if number % 2 else None,
                "error_message": texts[number % len(texts)],
                "client_id": 2**62 + number,
                "options": row.options.but(delay_amount=float(number)),
                "set_aside_by": 7,
                "expected_at": None,
            },
        )
        for number, row in enumerate(reversed(rows))
    ]
    changed = update_each(ledger, changes)
    assert queries.get_many(ledger, ids([*changed, spared])) == [*changed, spared]


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_mysql_gets_no_statement_for_each_row_and_none_that_is_too_long(ledger):
    arm_many(ledger, 450)
    rows = queries.search(ledger, Filter())
    sent = []
    sa.event.listen(ledger.engine, "before_cursor_execute", lambda *call: sent.append((call[2], call[5])))
    update_each(ledger, [(row, {"client_id": row.id}) for row in rows])
    assert [is_many for statement, is_many in sent if statement.startswith("UPDATE")] == [False] * 3

    # Together these are over the 16 MiB that MariaDB takes in one statement.
    data = {row.id: f'"{row.id:>1000000}"' for row in rows[:18]}
    update_each(ledger, [(row, {"continuation_data": data[row.id]}) for row in rows[:18]])
    assert queries.data_of(ledger, data.keys()) == data
