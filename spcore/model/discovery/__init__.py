"""Asks the plugins about a model: its towers, its patches, and the kernel for each layer."""
