"""The DAG that starts delayed runs."""
