from airflow.sdk import DAG
from recording import after

with DAG("bystander"):
    after()
