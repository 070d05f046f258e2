"""Numba kernels that stand in for torch modules."""
