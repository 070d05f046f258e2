"""Fresh on-policy samples: annotated, then cut into minibatches."""
