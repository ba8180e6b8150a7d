"""Judges the ops of a real training step."""
