"""A check from an example call. The call is taken apart, and its domain is read from its arrays and its reference."""
