"""``make sql``."""

from pathlib import Path

from airflow_delay_provider.ledger.store.migrations import ddl

if __name__ == "__main__":
    folder = Path(__file__).parents[1] / "sql"
    folder.mkdir(exist_ok=True)
    for dialect in ("mysql", "postgresql", "sqlite"):
        (folder / f"{dialect}.sql").write_text(ddl(dialect))
