"""Reads and writes of Airflow's own database, for the keeper, the page and the command line."""
