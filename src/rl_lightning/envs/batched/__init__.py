"""Simulators that step a whole batch at once, on arrays or on tensors."""
