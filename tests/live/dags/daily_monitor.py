"""A monitor DAG that runs once when Airflow finds it. After that the tests start its runs."""

from datetime import timedelta

from airflow_delay_provider import monitor_dag

monitor_dag(timedelta(days=1))
