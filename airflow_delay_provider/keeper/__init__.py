"""The keeper: all that needs Airflow's own database. It runs in the API server.

``loop`` runs the jobs that ``jobs`` lists. Each other module is one of those jobs, or a part of one.
"""
