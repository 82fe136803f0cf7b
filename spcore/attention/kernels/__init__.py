"""Attention on one device: the contract that backends fulfil, and the portable kernels."""
