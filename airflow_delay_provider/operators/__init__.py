"""The operators. Modules that a DAG file loads import the ledger only once a task runs."""
