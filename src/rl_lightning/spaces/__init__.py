"""Observations and actions of any space as flat arrays, and whether two spaces fit."""
