"""The array namespaces that references run on: NumPy, CuPy and the rounding simulator."""
