"""Settings, errors, schedules, randomness and agreement between ranks."""
