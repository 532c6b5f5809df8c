"""``DelayHook``, and the values that it returns."""
