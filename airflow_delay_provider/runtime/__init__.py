"""All that leans on the parts of Airflow that are not public, and the way from a Connection to the ledger."""
