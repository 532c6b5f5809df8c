"""The keeper: all that needs Airflow's own database. It runs in the API server."""
