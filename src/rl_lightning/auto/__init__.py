"""`auto.yaml`: survey the environment, race a few configs, and train the best."""
