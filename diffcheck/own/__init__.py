"""Checking a user's own op in one call."""
