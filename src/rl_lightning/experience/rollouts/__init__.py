"""Fresh on-policy samples: their returns are computed, and they are cut into minibatches."""
