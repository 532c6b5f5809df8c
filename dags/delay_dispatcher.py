"""Starts the runs that `DelayedRunOperator` and `DelayHook.schedule_runs` schedule."""

from airflow_delay_provider import dispatcher_dag

dag = dispatcher_dag()
