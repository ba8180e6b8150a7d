"""Results as plain data, and how they are shown."""
