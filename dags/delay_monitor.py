"""Settles delays that nobody saw end, and backfills the overdue. Every installation needs it."""

from airflow_delay_provider import monitor_dag

dag = monitor_dag()
