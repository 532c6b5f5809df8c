"""A delay's way through the ledger: it is armed, it fires, its work starts, and at last it is purged."""
