"""Acting in environments. Collectors return raw facts and hold no learning maths."""
