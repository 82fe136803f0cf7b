"""Checks that the code which runs on a shard treats each token by itself, outside attention."""
