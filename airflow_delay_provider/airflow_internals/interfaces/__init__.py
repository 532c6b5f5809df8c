"""What the page, the REST API and the command line borrow from Airflow: its login, flags and masking."""
