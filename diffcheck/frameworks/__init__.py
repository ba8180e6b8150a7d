"""Thin forwards for the repro scripts that the first release wrote. Nothing else may import them."""
