"""Turning an agent that Stable-Baselines3 saved into a checkpoint, without Stable-Baselines3."""
