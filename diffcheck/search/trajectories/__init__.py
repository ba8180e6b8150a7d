"""The source and the oracle for the trajectories of an optimizer."""
