"""The hints that keep waiting delays out of the way of Airflow's scheduler and triggerer."""
