"""Reading times, and working out deadlines. Nothing here imports Airflow or looks at a clock.

``deadline`` is the way in. It combines ``amounts`` and ``durations`` (how long), ``moments`` and
``time_of_day`` (until when), and ``schedule`` (a window, read through ``week``, ``days_off`` and ``zones``).
"""
