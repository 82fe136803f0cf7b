"""Keeps equal what every rank holds a copy of: the weights and the random generators."""
