"""The version, in a module of its own so that the core can read it without importing its facade."""

__version__ = "0.1.1"
