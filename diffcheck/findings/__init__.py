"""What is kept of a failure: its message, fixture and repro. And the failures that are already known."""
