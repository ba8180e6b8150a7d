"""The suite that `diffcheck run`, pytest and tox all run."""
