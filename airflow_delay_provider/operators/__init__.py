"""The operators, as a DAG file sees them. What they do when their task runs is in ``on_worker``.

Only that package imports the ledger, so a DAG file does not load it.
"""
