"""Compares a tiny model of every type in transformers with the stock model, on two ranks. `__main__.py` starts it."""
