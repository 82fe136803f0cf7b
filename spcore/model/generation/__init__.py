"""Caches and `generate`."""
