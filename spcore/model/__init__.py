"""Cuts a model at its layers, and joins it to the attention engine."""
