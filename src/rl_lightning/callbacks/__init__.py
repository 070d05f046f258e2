"""Callbacks that a config or a script can add."""
