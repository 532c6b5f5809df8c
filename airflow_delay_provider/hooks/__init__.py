"""``DelayHook``."""
