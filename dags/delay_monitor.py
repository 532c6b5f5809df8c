"""Closes the delays of tasks that have ended, and fires overdue ones. Every installation needs it."""

from airflow_delay_provider import monitor_dag

dag = monitor_dag()
