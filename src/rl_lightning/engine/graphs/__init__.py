"""A whole update as one graph: traced from the algorithm, then built or captured."""
