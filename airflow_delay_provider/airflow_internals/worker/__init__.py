"""What a task or a trigger needs of Airflow's private parts. Nothing here reads Airflow's database."""
