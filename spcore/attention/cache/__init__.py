"""Cached keys that are sharded over the ranks, and attention to them."""
