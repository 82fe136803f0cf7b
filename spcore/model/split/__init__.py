"""Runs a tower's layers on this rank's shard of the tokens."""
