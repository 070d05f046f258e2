"""Numba code that stands in for small networks, and stands aside for what it cannot honour."""
