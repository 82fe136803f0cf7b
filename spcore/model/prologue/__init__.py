"""Keeps the code before and between a tower's layers on the shard: embeddings, rotary tables, merging images."""
