"""From an Airflow Connection to the ledger, and the ledger's operations for tasks."""
