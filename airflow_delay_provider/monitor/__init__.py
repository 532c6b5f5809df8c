"""The DAG that reconciles the ledger with Airflow."""
