"""What `fit` does: a plan in, a tracked and checkpointed run out."""
