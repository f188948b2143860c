"""Numba compile options, special functions, quadrature and linear algebra for small or sparse matrices."""
