"""Decides whether a difference is a fault or rounding."""
