"""``airflow delays``."""
