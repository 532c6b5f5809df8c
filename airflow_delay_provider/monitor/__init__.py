"""The monitor: a DAG that brings the ledger into line with Airflow's tasks, also where no keeper runs."""
