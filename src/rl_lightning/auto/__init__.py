"""`auto.yaml`: probe the environment, try a few configs, and train the best."""
