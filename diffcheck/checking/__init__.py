"""Checks a user's function or optimizer in one call."""
