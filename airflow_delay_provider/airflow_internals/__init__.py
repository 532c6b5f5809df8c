"""All that leans on the parts of Airflow that are not public, and the way from a Connection to the ledger.

Any release of Airflow may drop a private name, and that must cost only the feature that needs it. So the
modules here import in two ways:

- A module that DAG files, the page, the command line or the keeper's loop load imports each private name
  inside the function that uses it.
- A module that serves one feature, such as one job of the keeper, imports at its top as usual.

``tests/airflow_internals/test_missing_names.py`` holds them to that.
"""
