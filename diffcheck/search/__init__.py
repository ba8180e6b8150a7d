"""Explores a source's cases, and shrinks and diagnoses what fails. `calls` and `trajectories` are its two kinds."""
