"""The tables and every change to them, in SQLAlchemy Core. Nothing here imports Airflow."""
