"""Logging a run to MLflow."""
