"""What a new delay does to others with the same key: replacing, keeping, bursts, and identities of runs."""
