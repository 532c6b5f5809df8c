"""What can keep a delay or its work from going: holds, throttles, windows, cancels and blocked targets."""
