"""What runs on a worker: arming a delay, following it, choosing its branch, and the start check."""
