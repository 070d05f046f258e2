"""Scoring a policy, and recording its episodes."""
