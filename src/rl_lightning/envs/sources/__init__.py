"""Where experience comes from. A source describes itself, and opens batches and arenas."""
