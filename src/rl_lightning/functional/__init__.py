"""Stateless maths: returns, losses and targets."""
