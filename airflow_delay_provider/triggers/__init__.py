"""What runs in the triggerer. Class paths and kwargs here are stored data: waits outlive upgrades."""
