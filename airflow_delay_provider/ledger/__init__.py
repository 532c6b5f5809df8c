"""The tables and every change to them, in SQLAlchemy Core. Nothing here imports Airflow.

Each part imports only from those before it: ``store``, ``reading``, ``steering``, ``conditions``, ``keys``
and ``lifecycle``.
"""
