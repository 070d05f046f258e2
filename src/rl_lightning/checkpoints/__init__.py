"""Reading checkpoints, without Lightning or MLflow."""
