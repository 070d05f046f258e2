"""Environments as numba functions, for the fused collector."""
