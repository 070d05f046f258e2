"""What an environment is like, and what is wrong with it, before any training."""
