"""Joins a transformers model to the attention engine. One folder for each job; docs/architecture.md has the order."""
