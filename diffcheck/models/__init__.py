"""Whole models: which layer is wrong, and whether each op of a real step is computed right."""
