"""Chooses which rank holds which tokens, and the cheapest exchange for each kind of layer."""
