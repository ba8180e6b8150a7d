"""Finds where a NaN or Inf is born."""
