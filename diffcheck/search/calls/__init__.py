"""The source and the oracle for the calls of an op."""
