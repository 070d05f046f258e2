"""Stored transitions for off-policy learning."""
