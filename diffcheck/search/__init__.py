"""Explores an op's domain, and shrinks what fails."""
