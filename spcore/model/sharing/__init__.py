"""Computes the tokens that several rows or documents have in common once: the option `share_prefixes`."""
