"""How batches become updates: stepped by Lightning, eagerly without it, or as a built graph."""
