"""From an Airflow Connection to the ledger, with one module for each database's driver."""
