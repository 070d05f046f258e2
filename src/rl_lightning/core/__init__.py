"""Errors, validation, schedules, randomness and agreement between ranks."""
