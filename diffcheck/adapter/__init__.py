"""Makes a whole `Backend` of the few functions that a plug-in has."""
