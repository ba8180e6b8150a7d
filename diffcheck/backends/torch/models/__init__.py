"""Judges a torch model layer by layer."""
