"""Reading the ledger: the filter and its SQL, lists and counts. Nothing here writes."""
