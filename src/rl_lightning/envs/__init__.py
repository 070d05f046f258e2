"""Gymnasium environments as batches of arrays. Nothing here imports torch."""
