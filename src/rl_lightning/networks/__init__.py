"""Policies, critics and their parts: plain torch modules."""
