"""Datasets that collect as they are read. They never import an algorithm."""
