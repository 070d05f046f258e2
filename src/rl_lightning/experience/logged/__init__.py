"""Logged steps: recording them, reading and checking them, and drawing batches from them."""
