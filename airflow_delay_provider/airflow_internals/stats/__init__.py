"""The metrics that go through Airflow's Stats."""
