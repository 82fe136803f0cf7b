"""Reversible changes to one model's modules, and the plugins' patches that are made of them."""
